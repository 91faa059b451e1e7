# shellcheck shell=bash disable=SC2154 # guest.sh comes first.
# Steps for the fast lane's tests in the guest. The volume has the file 1.

lane_load=("$BUILD/aiosfs-run" "$BUILD/tests/system/programs/lane_load" "$mnt/1")
tracing=/sys/kernel/tracing
mount -t tracefs tracefs $tracing

counter() {
	"$BUILD/aiosctl" stats "$mnt" | awk -v name="$1" '$1 == name { print $2 }'
}

save_counts() {
	"$BUILD/aiosctl" stats "$mnt" --json >"$1.json"
	cat /sys/block/nvme0n1/stat >"$1.stat"
}

# trace_reads NAME READS [threaded]: saves which task set up each NVMe command.
trace_reads() {
	# The daemon reads the file's inode and map now.
	"${lane_load[@]}" 1
	save_counts "$1-before"
	: >$tracing/trace
	echo 1 >$tracing/events/nvme/nvme_setup_cmd/enable
	"${lane_load[@]}" "${@:2}"
	echo 0 >$tracing/events/nvme/nvme_setup_cmd/enable
	cat $tracing/trace >"$1.trace"
	save_counts "$1-after"
}

await_lane_reads() {
	local before
	before=$(counter lane_reads)
	until (($(counter lane_reads) > before + 20)); do kill -0 "$load"; done
}

start_lane_load() {
	"${lane_load[@]}" 0 &
	load=$!
	await_lane_reads
}

# kill_beside_an_idle_client NODE lone|threaded: while the client has NODE open, its mount is busy.
kill_beside_an_idle_client() {
	mount --bind "$1" "$1"
	coproc "$BUILD/aiosfs-run" "$BUILD/tests/system/programs/stalled_reader" "$2" "$mnt/1" 0
	read -r <&"${COPROC[0]}"
	refused /dev/null umount "$1"
	kill_daemon
	until umount "$1" 2>/dev/null; do sleep 0.1; done
	kill -0 "$COPROC_PID"
	kill -KILL "$COPROC_PID"
}
