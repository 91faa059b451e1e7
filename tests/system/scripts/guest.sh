# shellcheck shell=bash
# Steps for the scripts that tests run in the guest. The current folder is shared with the host.
set -Eeuo pipefail
trap 'echo "failed: $BASH_COMMAND" >&2' ERR

mnt=/run/mnt
mkdir "$mnt"
# A prefix for the commands that should not run as root.
as=()

# mount_volume SOURCE [ARGUMENT...]
mount_volume() {
	"${as[@]}" "$BUILD/aiosfs" "$1" "$mnt" -f "${@:2}" &
	daemon=$!
	until grep -q " $mnt fuse.aiosfs " /proc/mounts; do
		kill -0 "$daemon"
		sleep 0.1
	done
}

# unmount_volume [FILE]: saves the statistics in FILE first.
unmount_volume() {
	"${as[@]}" "$BUILD/aiosctl" stats "$mnt" --json >"${1:-stats.json}"
	"${as[@]}" "$BUILD/aiosctl" umount "$mnt"
	wait "$daemon"
}

# Both aiosctl, whose message is saved in the file unmount, and the daemon must report a failure.
unmount_after_failure() {
	"$BUILD/aiosctl" stats "$mnt" --json >stats.json
	refused unmount "$BUILD/aiosctl" umount "$mnt"
	refused /dev/null wait "$daemon"
}

kill_daemon() {
	kill -KILL "$daemon"
	wait "$daemon" || true
	umount --lazy "$mnt"
}

run_programs() {
	"$PROJECT/tools/lib/workload" "$mnt" /usr/include/linux/usb 2
}

save_tree() {
	python3 -IS "$PROJECT/tests/system/harness/tree.py" "$mnt" >tree.json
}

# Passthrough commands bypass these counters.
save_block_layer_writes() {
	local writes
	read -r _ _ _ _ writes _ </sys/block/nvme0n1/stat
	echo "$writes" >writes.json
}

# refused FILE COMMAND...: COMMAND must fail. Its stderr is saved in FILE.
refused() {
	if "${@:2}" 2>"$1"; then
		echo "not refused: ${*:2}" >&2
		return 1
	fi
}

# mkdir_unless_aborted FOLDER: a commit in the background may have met the fault first.
mkdir_unless_aborted() {
	mkdir "$1" 2>mkdir.log || grep -q 'Read-only file system' mkdir.log
}

# Moves the programs to where an ordinary user can run them, and has that user do the mounting.
become_nobody() {
	mkdir /run/bin
	cp "$BUILD/aiosfs" "$BUILD/aiosctl" /run/bin
	BUILD=/run/bin
	chown nobody "$mnt"
	as=(setpriv --reuid=nobody --regid=nogroup --clear-groups)
}

# export_over_loop TABLE: makes a device-mapper device, `under`, into the namespace /dev/ng1n1.
export_over_loop() {
	local target=/sys/kernel/config/nvmet
	dmsetup create --noudevsync under --table "$1"
	dmsetup mknodes
	mount -t configfs config /sys/kernel/config
	mkdir -p $target/subsystems/test/namespaces/1 $target/ports/1
	echo 1 >$target/subsystems/test/attr_allow_any_host
	echo -n /dev/mapper/under >$target/subsystems/test/namespaces/1/device_path
	echo 1 >$target/subsystems/test/namespaces/1/enable
	echo loop >$target/ports/1/addr_trtype
	ln -s $target/subsystems/test $target/ports/1/subsystems/test
	echo transport=loop,nqn=test >/dev/nvme-fabrics
	until [[ -e /dev/ng1n1 && -e /dev/nvme1n1 ]]; do sleep 0.1; done
}

# replace_table TABLE
replace_table() {
	dmsetup load under <<<"$1"
	dmsetup resume --noudevsync --nolockfs under
}

drive_sectors() {
	cat /sys/block/nvme0n1/size
}
