#!/bin/bash
# lane_programs.sh write|read FOLDER: makes files, and then has programs check them while cold.
set -euo pipefail
cd "$2"
export GIT_CONFIG_GLOBAL=/dev/null GIT_CONFIG_SYSTEM=/dev/null
fio=(fio --name=fio --size=2m --bs=4k --verify=crc32c --verify_state_save=0 --output=/dev/null)
if [[ $1 == write ]]; then
	"${fio[@]}" --rw=write --do_verify=0
	sqlite3 rows.db 'CREATE TABLE t(k BLOB PRIMARY KEY, v BLOB);
		INSERT INTO t SELECT randomblob(200), randomblob(500) FROM generate_series(1, 2000)'
	cp -r /usr/include/linux/usb tree
	git -C tree init -q -b main
	git -C tree add -A
	git -C tree -c user.name=test -c user.email=test@example.invalid commit -qm 'Add the tree'
	git -C tree repack -adq
else
	"${fio[@]}" --rw=randread --readonly --verify_fatal=1
	[[ $(sqlite3 -readonly rows.db 'PRAGMA integrity_check; SELECT count(*) FROM t') == $'ok\n2000' ]]
	git clone -q --no-local tree clone
	git -C clone fsck --full --strict --no-progress
	diff -r -x .git /usr/include/linux/usb clone
fi
