# shellcheck shell=bash
# Finds or builds a fio that has the libblkio engine. Source it after image.sh.

# The engine came with fio 3.34, later than Debian 12.
fio_suite=trixie
built_fio=${cache:?}/fio-$(sha256sum <"${BASH_SOURCE[0]}" | cut -c1-12)

has_engine() { "$1" --enghelp=libblkio 2>/dev/null | grep -q libblkio_path; }

# fetch_fio_source DIR. apt checks the signatures, with lists of its own in DIR.
fetch_fio_source() {
	local mirror options
	mirror=$(debian_mirror || true)
	[[ -n $mirror ]] || die "apt knows no Debian mirror here; set VBR_MIRROR to one, or FIO to a fio that has the libblkio engine"
	mkdir -p "$1/lists/partial" "$1/none"
	echo "deb-src [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $fio_suite main" >"$1/sources.list"
	options=(-qq -o "Dir::Etc::SourceList=$1/sources.list" -o "Dir::Etc::SourceParts=$1/none" -o "Dir::State::Lists=$1/lists"
		-o "Dir::Cache=$1" -o "APT::Sandbox::User=$(id -un)" -o Acquire::Languages=none)
	(cd "$1" && apt-get "${options[@]}" update && apt-get "${options[@]}" source --download-only fio && dpkg-source -x fio_*.dsc source)
}

# compile_fio DIR. Where the host lacks libblkio, the lab image lends its own,
# with the loader and the libraries that it needs.
compile_fio() {
	local lib=${image:?}/root/usr/lib/x86_64-linux-gnu
	cd "$1/source" || return
	if ! pkg-config --exists blkio; then
		mkdir ../blkio
		cp "$image/root/usr/include/blkio.h" "$lib/libblkio.so" ../blkio/
		printf '%s\n' 'Name: blkio' 'Description: from the lab image' "$(grep ^Version: "$lib/pkgconfig/blkio.pc")" \
			'Cflags: -I../blkio' 'Libs: -L../blkio -lblkio -Wl,--allow-shlib-undefined' >../blkio/blkio.pc
		export PKG_CONFIG_PATH=$1/blkio
	fi
	# Whatever else this host has, the program must also run in the lab. No option
	# turns libaio off, and its file has another name in each Debian release.
	mkdir ../without
	echo '#error' >../without/libaio.h
	export CPATH=$1/without
	./configure --disable-native --disable-{numa,rdma,rados,rbd,http,gfapi,pmem,libnfs,libzbc,tcmalloc,lex,xnvme,isal,dfs} &&
		grep -q CONFIG_LIBBLKIO config-host.h && make -j "$(nproc)" fio
}

build_fio() {
	local work=$built_fio.building log=$cache/fio-build.log
	need_packages gcc make libc6-dev pkg-config dpkg-dev debian-archive-keyring
	if ! pkg-config --exists blkio; then
		if apt-cache show libblkio-dev >/dev/null 2>&1; then need_packages libblkio-dev; else need_image; fi
	fi
	say "building fio with the libblkio engine in $cache (once; about a minute)"
	rm -rf "$work"
	if ! (fetch_fio_source "$work" && compile_fio "$work") >"$log" 2>&1; then
		tail -n 20 "$log" >&2
		die "could not build fio; the whole log is in $log"
	fi
	mv "$work/source/fio" "$built_fio"
	rm -rf "$work"
}

# need_built_fio builds fio unless it is in the cache.
need_built_fio() {
	local lock
	mkdir -p "$cache"
	exec {lock}>"$cache/fio.lock"
	flock "$lock"
	[[ -x $built_fio ]] || build_fio
	exec {lock}>&-
}

# need_fio sets the array fio to a command that runs on this host.
need_fio() {
	local lib=$image/root/usr/lib/x86_64-linux-gnu
	fio=("${FIO:-fio}")
	! has_engine "${fio[0]}" || return 0
	[[ -z ${FIO-} ]] || die "FIO=$FIO lacks the libblkio engine, or is older than 3.35; unset it to have one built"
	need_built_fio
	fio=("$built_fio")
	! has_engine "$built_fio" || return 0
	need_image
	fio=("$lib/ld-linux-x86-64.so.2" --library-path "$lib" "$built_fio")
}
