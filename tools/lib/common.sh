# shellcheck shell=bash
# What the scripts in tools/ share: messages, Debian packages and builds.

project=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
# An ordinary user's PATH lacks mke2fs, e2fsck and depmod.
export PATH=$PATH:/usr/sbin:/sbin

heading() {
	printf '\n== %s\n' "$*"
}

say() {
	printf '%s: %s\n' "${0##*/}" "$*" >&2
}

die() {
	say "$@"
	exit 1
}

as_root() {
	if ((EUID == 0)); then
		"$@"
	elif command -v sudo >/dev/null; then
		sudo "$@"
	else
		die "sudo is missing; run this as root: $*"
	fi
}

apt_update() {
	as_root apt-get update -qq
	has_updated_apt=true
}

need_packages() {
	local package installed missing=()
	if ! command -v dpkg-query >/dev/null; then
		say "this is not Debian; assuming that the equivalents of these are installed: $*"
		return
	fi
	installed=$(dpkg-query -W -f ' ${Package}:${db:Status-Status}' "$@" 2>/dev/null) || true
	for package; do
		[[ $installed == *" $package:installed"* ]] || missing+=("$package")
	done
	((${#missing[@]})) || return 0
	say "installing ${missing[*]}"
	[[ ${has_updated_apt:-} ]] || apt_update
	as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
		--no-remove -o DPkg::Lock::Timeout=300 "${missing[@]}" >/dev/null
}

# The lists of packages, by purpose.
packages_for() {
	local purpose
	for purpose; do
		case $purpose in
		build) echo meson ninja-build gcc libc6-dev pkg-config libfuse3-dev fuse3 liburing-dev \
			libnvme-dev libext2fs-dev libisal-dev libbsd-dev libmd-dev libblkid-dev libmount-dev \
			libcap-dev libseccomp-dev e2fsprogs ;;
		workload) echo git sqlite3 fio attr acl ;;
		callers) echo fdisk fuse-overlayfs libcap2-bin passwd rsync strace systemd vim xz-utils zstd ;;
		guest) echo qemu-system-x86 busybox-static cpio kmod xz-utils dmsetup ;;
		suites) echo libacl1-dev ca-certificates ;;
		# Debian 12's cargo is too old; its current one has another name.
		rust) grep -qs '^12\.' /etc/debian_version && echo cargo-web || echo cargo ;;
		compare) echo python3 procps fio fuse2fs rsync rocksdb-tools sysbench mariadb-server-core mariadb-client-core ;;
		package) echo git build-essential debhelper ;;
		test) echo libcmocka-dev python3-venv ;;
		fuzz) echo clang libclang-rt-dev ;;
		lint) echo clang-format clang-tidy shellcheck ;;
		*) die "no package list is called $purpose" ;;
		esac
	done
}

# install_for PURPOSE...
install_for() {
	local list
	list=$(packages_for "$@")
	# shellcheck disable=SC2086 # Package names hold no spaces.
	need_packages $list
}

# build NAME MESON_OPTION...: builds in build/NAME, and is quiet unless that fails.
build() {
	local dir=$project/build/$1 output
	shift
	if [[ ! -e $dir/build.ninja ]]; then
		output=$(meson setup "$dir" "$project" "$@" 2>&1) || {
			echo "$output" >&2
			return 1
		}
	fi
	output=$(ninja -C "$dir" -k 0 2>&1) || {
		grep -v '^\[[0-9]*/[0-9]*\] ' <<<"$output" >&2
		return 1
	}
}

build_release() {
	install_for build
	build release -Dbuildtype=release -Dtests=false
}
