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
	until grep -Eq " $mnt fuse(blk)?.aiosfs " /proc/mounts; do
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

target=/sys/kernel/config/nvmet

# create_target DEVICE: makes it the namespace of an NVMe target in this guest, as yet without ports.
create_target() {
	mount -t configfs config /sys/kernel/config
	mkdir -p $target/subsystems/test/namespaces/1
	echo 1 >$target/subsystems/test/attr_allow_any_host
	echo -n "$1" >$target/subsystems/test/namespaces/1/device_path
	echo 1 >$target/subsystems/test/namespaces/1/enable
}

# open_port TRANSPORT, close_port TRANSPORT: loop is port 1, and tcp port 2.
declare -A ports=([loop]=$target/ports/1 [tcp]=$target/ports/2)
open_port() {
	local port=${ports[$1]}
	mkdir -p "$port"
	echo "$1" >"$port/addr_trtype"
	if [[ $1 == tcp ]]; then
		busybox ip link set lo up
		echo ipv4 >"$port/addr_adrfam"
		echo 127.0.0.1 >"$port/addr_traddr"
		echo 4420 >"$port/addr_trsvcid"
	fi
	ln -s $target/subsystems/test "$port/subsystems/test"
}

close_port() {
	rm "${ports[$1]}/subsystems/test"
}

# connect TRANSPORT: the first connection gives the namespace /dev/ng1n1, and others add paths to it.
connect() {
	local address=
	[[ $1 != tcp ]] || address=,traddr=127.0.0.1,trsvcid=4420,reconnect_delay=1
	echo "transport=$1,nqn=test,keep_alive_tmo=120$address" >/dev/nvme-fabrics
	until [[ -e /dev/ng1n1 && -e /dev/nvme1n1 ]]; do sleep 0.1; done
}

# export_over_loop TABLE: makes a device-mapper device, `under`, into the namespace /dev/ng1n1.
export_over_loop() {
	dmsetup create --noudevsync under --table "$1"
	dmsetup mknodes
	create_target /dev/mapper/under
	open_port loop
	connect loop
}

# replace_table TABLE
replace_table() {
	dmsetup load under <<<"$1"
	dmsetup resume --noudevsync --nolockfs under
}

drive_sectors() {
	cat /sys/block/nvme0n1/size
}

# Fills the kernel's export tables as mountd would, with the mount as the root of NFS 4.
export_over_nfs() {
	local tables=/proc/net/rpc never=2147483647 any_port_and_fsid=$((0x2402))
	busybox ip link set lo up
	[[ -e /proc/fs/nfsd/threads ]] || mount -t nfsd nfsd /proc/fs/nfsd
	echo '-3 +4' >/proc/fs/nfsd/versions
	echo 10 >/proc/fs/nfsd/nfsv4gracetime
	echo 'tcp 2049' >/proc/fs/nfsd/portlist
	echo 2 >/proc/fs/nfsd/threads
	echo "nfsd 127.0.0.1 $never test" >$tables/auth.unix.ip/channel
	echo "test $mnt $never $any_port_and_fsid 65534 65534 0" >$tables/nfsd.export/channel
	printf '%s\n' "test 1 \x00000000 $never $mnt" >$tables/nfsd.fh/channel
}

stop_nfs_server() {
	echo 0 >/proc/fs/nfsd/threads
}
