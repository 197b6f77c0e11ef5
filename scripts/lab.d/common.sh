# shellcheck shell=bash
# What every script of the project shares. Source it.

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd -P)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/vhost-blk-rdma
export checkout cache

say() { printf '%s: %s\n' "${0##*/}" "$*" >&2; }

die() {
	say "$@"
	exit 1
}

# misuse reports a wrong command line.
misuse() {
	say "$*; see $0 --help"
	exit 2
}

# usage prints the comment at the top of the running script.
usage() { sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0"; }

as_root() {
	if ((EUID == 0)); then
		"$@"
	elif command -v sudo >/dev/null; then
		sudo "$@"
	else
		die "this step needs root and sudo is missing; run as root: $*"
	fi
}

# need_packages NAME... installs the Debian packages that are missing. Where
# there is no apt it only names them, since they may well be there already.
need_packages() {
	local name missing=()
	if ! command -v apt-get >/dev/null; then
		say "not a Debian system; this step needs your equivalents of: $*"
		return
	fi
	for name; do
		[[ $(dpkg-query -W -f '${db:Status-Status}\n' "$name" 2>/dev/null) == installed* ]] || missing+=("$name")
	done
	((${#missing[@]})) || return 0
	say "installing ${missing[*]}"
	# One broken third-party source fails the update; the install may still work.
	as_root apt-get -qq update >&2 || true
	as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=600 \
		install --no-install-recommends "${missing[@]}" >/dev/null ||
		die "could not install ${missing[*]}; fix apt's error above and run this again"
}

# build_agent FILE builds the test guest's init. The same source gives the same bytes.
build_agent() {
	CGO_ENABLED=0 go -C "$checkout" build -buildvcs=false -ldflags=-s -o "$1" ./test/guestagent
}

need_binary() {
	[[ -x $checkout/bin/vhost-blk-rdma ]] || make -C "$checkout" build >&2
}

# wait_for_socket PID PATH fails if the process ends before the socket appears.
# A sidecar can serve once its control socket is there.
wait_for_socket() {
	until [[ -S $2 ]]; do
		kill -0 "$1" 2>/dev/null || return
		sleep 0.1
	done
}

need_compiler() {
	command -v go >/dev/null || die "Go is not on PATH; install the version that go.mod names"
	need_packages gcc libc6-dev libibverbs-dev librdmacm-dev
}

need_e2e() {
	need_compiler
	need_packages apparmor cpio git jq libnbd-bin libvirt-{clients,daemon,daemon-driver-qemu} libxml2-utils mtools qemu-{system-x86,utils} syslinux systemd
}
