# shellcheck shell=bash disable=SC2154 # guest.sh comes first.
# Takes the guest's drive away under a load. The daemon's messages must go to the file /run/log.

touch /run/log
trap 'cp /run/log log' EXIT

# The whole drive, for its block-layer statistics.
disk=nvme0n1

# Where any user can run it.
cp "$BUILD/tests/system/programs/sync_load" /run

# await COMMAND...: for as long as the load lives.
await() {
	until "$@"; do
		kill -0 "$load"
		sleep 0.1
	done
}

failures() {
	grep -c 'trying again' /run/log || true
}

has_met_outage() {
	(($(failures) > failures_before))
}

start_load() {
	"${as[@]}" /run/sync_load payload "$mnt/$1" >"$1.load" &
	load=$!
	await test -s "$1.load"
	failures_before=$(failures)
}

# ride_out NAME COMMAND...: COMMAND causes an outage, sees that has_met_outage, and ends it.
ride_out() {
	start_load "$1"
	"${@:2}"
	kill "$load"
	wait "$load"
	watch_recovery "$1"
}

save_statistics() {
	"${as[@]}" "$BUILD/aiosctl" stats "$mnt" --json >"$1.json"
	cat "/sys/block/$disk/stat" >"$1.stat"
}

# Saves the statistics before and after some more work.
watch_recovery() {
	save_statistics "$1-before"
	"${as[@]}" dd if=payload of="$mnt/$1-later" bs=4k count=4 oflag=dsync status=none
	"${as[@]}" dd if=payload of="$mnt/$1-later" bs=4k count=1 oflag=dsync conv=notrunc status=none
	# Only a command with one buffer can use a registered one. A commit has several, a checkpoint one.
	"${as[@]}" "$BUILD/aiosctl" sync "$mnt"
	save_statistics "$1-after"
}

reset_once() {
	echo 1 >"/sys/class/nvme/$1/reset_controller"
	has_met_outage
}

# reset_controller NAME: until the load has run into a reset.
reset_controller() {
	await reset_once "$1"
}

# set_ana_state TRANSPORT STATE
set_ana_state() {
	echo "$2" >"${ports[$1]}/ana_groups/1/ana_state"
}

# pass_through_ana_state STATE [TRANSPORT]: from the loop port, back to it or on to that one.
pass_through_ana_state() {
	set_ana_state loop "$1"
	await has_met_outage
	sleep 0.5
	set_ana_state "${2:-loop}" optimized
}

# For long enough that a reconnection fails.
take_target_away() {
	dmesg --clear
	close_port tcp
	await has_met_outage
	until [[ $(dmesg) == *'Failed reconnect attempt'* ]]; do sleep 0.1; done
	open_port tcp
}

# once_a_read_waits COMMAND...: runs it when some program is reading a block device.
once_a_read_waits() {
	until grep -qs blkdev_read_iter /proc/[0-9]*/task/*/stack; do sleep 0.2; done
	"$@"
}
