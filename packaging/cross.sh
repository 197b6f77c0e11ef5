# shellcheck shell=bash disable=SC2154 # common.sh sets cache.
# Builds for another architecture. Source it after common.sh.

# architecture NAME prints Go's and Debian's name for it, given theirs or RPM's.
architecture() {
	case $1 in
	amd64 | x86_64 | x86-64) echo amd64 ;;
	arm64 | aarch64) echo arm64 ;;
	*) die "unknown architecture '$1'; choose amd64 or arm64" ;;
	esac
}

# machine_name ARCH prints what uname, RPM and QEMU call it.
machine_name() { if [[ $1 == amd64 ]]; then echo x86_64; else echo aarch64; fi; }

# private_apt DIR ARCH [SOURCES] makes apt in this shell keep its state in DIR, where
# nothing is installed yet. It then needs no root, and takes none of the system's locks.
private_apt() {
	command -v apt-get >/dev/null || die "fetching Debian's $2 packages needs apt; use a Debian system"
	mkdir -p "$1"/{lists,archives}/partial
	: >"$1/status"
	cat >"$1/apt.conf" <<-END
		#clear APT::Architectures;
		#clear APT::Update;
		APT::Architecture "$2";
		APT::Architectures { "$2"; };
		APT::Install-Recommends "false";
		APT::Sandbox::User "$(id -un)";
		Acquire::Retries "3";
		Dir::Cache "$1";
		Dir::Cache::archives "$1/archives";
		Dir::State "$1";
		Dir::State::status "$1/status";
		${3:+Dir::Etc::sourcelist \"$3\"; Dir::Etc::sourceparts \"/dev/null\"; Dir::Etc::preferences \"/dev/null\"; Dir::Etc::preferencesparts \"/dev/null\";}
	END
	apt_options=(-qq -c "$1/apt.conf")
	# One broken third-party source fails the update; the downloads may still work.
	apt-get "${apt_options[@]}" update >&2 || true
}

# once DIR FUNCTION ARG... has the function fill a folder, unless DIR is there. The folder
# takes that name when it is complete. Never call this as a condition, which turns off set -e.
once() {
	local lock
	mkdir -p "${1%/*}"
	exec {lock}>"$1.lock"
	flock "$lock"
	if [[ ! -d $1 ]]; then
		rm -rf "$1.new"
		mkdir "$1.new"
		("$2" "$1.new" "${@:3}")
		mv "$1.new" "$1"
	fi
	exec {lock}>&-
}

sysroot_packages=(libibverbs{1,-dev} 'librdmacm1(t64)?' librdmacm-dev ibverbs-providers libnl-{,route-}3-200)

# fill_sysroot DIR ARCH unpacks the RDMA libraries of this system's own release, to which
# the C library of its cross compiler belongs.
fill_sysroot() {
	local deb names
	say "fetching the RDMA libraries for $2 (once)"
	private_apt "$1/apt" "$2"
	cd "$1/apt" || exit
	mapfile -t names < <(apt-cache "${apt_options[@]}" pkgnames | grep -xE "$(IFS='|' && echo "${sysroot_packages[*]}")")
	if ((${#names[@]} < ${#sysroot_packages[@]})) || ! apt-get "${apt_options[@]}" download "${names[@]}" >&2; then
		die "could not download the RDMA libraries for $2; add an apt source that has this architecture, or build on such a machine"
	fi
	for deb in *.deb; do dpkg-deb --extract "$deb" "$1"; done
	rm -r "$1/apt"
}

# build_for ARCH makes go build for that architecture, in this shell.
build_for() {
	local triplet sysroot dir
	need_compiler
	[[ $1 != "$(go env GOHOSTARCH)" ]] || return 0
	triplet=$(machine_name "$1")-linux-gnu
	need_packages "gcc-${triplet//_/-}" "libc6-dev-$1-cross"
	command -v "$triplet-gcc" >/dev/null || die "building for $1 needs $triplet-gcc; install it, or build on such a machine"
	sysroot=$cache/sysroot-$1-$({ echo "${sysroot_packages[*]}" && cat /etc/os-release; } | sha256sum | cut -c1-12)
	once "$sysroot" fill_sysroot "$1"
	export GOARCH=$1 CGO_ENABLED=1 CC=$triplet-gcc CGO_CPPFLAGS="-isystem '$sysroot/usr/include'" CGO_LDFLAGS='-O2 -g'
	for dir in "$sysroot"/{usr/,}"lib/$triplet"; do CGO_LDFLAGS+=" '-L$dir' '-Wl,-rpath-link,$dir'"; done
}
