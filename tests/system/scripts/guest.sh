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

# Moves the programs to where an ordinary user can run them, and has that user do the mounting.
become_nobody() {
	mkdir /run/bin
	cp "$BUILD/aiosfs" "$BUILD/aiosctl" /run/bin
	BUILD=/run/bin
	chown nobody "$mnt"
	as=(setpriv --reuid=nobody --regid=nogroup --clear-groups)
}
