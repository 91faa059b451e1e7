# shellcheck shell=bash
# Bash completion for aiosfs, aiosctl, aiosfs-compare and aiosfs-run.

_aiosfs_offer() {
	mapfile -t COMPREPLY < <(compgen -P "${3:-}" -W "$1" -- "$2")
}

_aiosfs_mount_options() {
	local words='ro rw kernel fakeroot uid= gid= umask= partition= offset= sb= norecovery discard
		directio lockfile= cache_size= commit= workers= writeback_cache relatime noatime strictatime
		nodiratime noacl minixdf data= errors= transport= backend= commit_mode= poll= lane= opens= allow_other
		auto_unmount fsname= nosymfollow grpid nouid32 resuid= resgid= max_dir_size_kb= data_err=
		journal_path= journal_dev= usrquota grpquota prjquota confine= new_owner='
	local last=${1##*,}
	compopt -o nospace 2>/dev/null
	_aiosfs_offer "$words" "$last" "${1%"$last"}"
}

_aiosfs() {
	if [[ $3 == -o ]]; then
		_aiosfs_mount_options "$2"
	elif [[ $2 == -* ]]; then
		_aiosfs_offer '-f -s -d -o --help --version' "$2"
	fi
}

_aiosctl() {
	if [[ $3 == -o ]]; then
		_aiosfs_mount_options "$2"
	elif [[ $2 == -* ]]; then
		_aiosfs_offer '--json --watch --help --version' "$2"
	elif ((COMP_CWORD == 1)); then
		_aiosfs_offer 'stats sync umount writable remount probe' "$2"
	elif [[ ${COMP_WORDS[1]} != probe ]]; then
		_aiosfs_offer "$(findmnt -rn -o TARGET,FSTYPE,FS-OPTIONS |
			awk '$2 ~ /^fuse.*\.aiosfs$/ || $3 ~ /,max_read=1095323475/ { print $1 }')" "$2"
	fi
}

_aiosfs_compare() {
	if [[ $3 == --only ]]; then
		_aiosfs_offer "$("$1" --list | awk 'NR > 1 { print $1, $2 }')" "$2"
	elif [[ $2 == -* ]]; then
		_aiosfs_offer "$("$1" --help | grep -oE -- '--[a-z]+')" "$2"
	fi
}

complete -o default -F _aiosfs aiosfs
complete -o default -F _aiosctl aiosctl
complete -o default -F _aiosfs_compare aiosfs-compare
complete -F _command aiosfs-run
