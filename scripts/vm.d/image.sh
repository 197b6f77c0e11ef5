# shellcheck shell=bash disable=SC2154 # scripts/vm sources what sets these.
# The recipe of the images of scripts/vm, which needs no root. An image is named after
# a hash of this file and of "configure", and holds:
#
#   root.img   Debian's essential packages and those below
#   4k/, 16k/  a kernel with that page size, and an initramfs less its /init

vm_suite=trixie
vm_packages=(mawk mount systemd iproute2 rpm libibverbs1 librdmacm1t64 ibverbs-providers)
vm_modules=(virtio_pci virtio_blk crc32c_generic crc32_generic ext4 9p 9pnet_virtio dummy loop rdma_rxe rdma_ucm nvmet_rdma)

# add_module NAME TREE copies a module after those that it needs, numbered in that order.
# One that is built in has no file.
add_module() {
	local name=${1//-/_} file other
	file=$(find kernel -name "${name//_/[-_]}.ko*")
	[[ -n $file && -z $(find "$2/modules" -name "*-$name.ko") ]] || return 0
	for other in $(PATH=$PATH:/usr/sbin:/sbin modinfo -F depends "$file" | tr , ' '); do add_module "$other" "$2"; done
	xz -dcf "$file" >"$2/modules/$module_count-$name.ko"
	module_count=$((module_count + 1))
}

# add_kernel METAPACKAGE DIR
add_kernel() {
	local name module_count=100
	name=$(apt-cache "${apt_options[@]}" depends --important "$1" | grep -oE 'linux-image-[0-9][^ >]*')
	apt-get "${apt_options[@]}" download "$name" busybox-static
	mkdir -p "$2" tree/{bin,dev,mnt,modules}
	dpkg-deb --extract "$name"_*.deb kernel
	dpkg-deb --extract busybox-static_*.deb kernel
	cp kernel/boot/vmlinuz-* "$2/vmlinuz"
	cp kernel/usr/bin/busybox tree/bin/
	ln -s busybox tree/bin/sh
	for name in "${vm_modules[@]}"; do add_module "$name" tree; done
	(cd tree && find . | cpio --quiet -o -H newc -R 0:0) >"$2/initramfs"
	rm -r kernel tree ./*.deb
}

# unpack_packages fills root/, and spares the emulated CPU what work it can. This host's
# dpkg registers the packages that run no script when they are unpacked. The others stay
# in archives/, uncompressed.
unpack_packages() {
	local deb
	mkdir root parts plain
	echo 2.0 >parts/debian-binary
	# base-files has the links that lead from /bin and /lib into /usr.
	for deb in archives/base-files_*.deb archives/*.deb; do
		dpkg-deb --ctrl-tarfile "$deb" >parts/control.tar
		if ! tar -tf parts/control.tar ./preinst &>/dev/null; then
			mv "$deb" plain/
			continue
		fi
		dpkg-deb --fsys-tarfile "$deb" >parts/data.tar
		tar -xpf parts/data.tar -C root --keep-directory-symlink --no-same-owner
		rm "$deb"
		ar qcS "$deb" parts/{debian-binary,control.tar,data.tar}
	done
	PATH=$PATH:/usr/sbin:/sbin dpkg --root "$PWD/root" --log /dev/null --no-triggers \
		--force-architecture,depends,not-root,unsafe-io --unpack plain/*.deb &>output ||
		die "unpacking the image's packages failed; the log is $PWD/output"
}

# fill_vm_image DIR ARCH
fill_vm_image() {
	local mirror work=$1/work start=$SECONDS
	need_packages binutils debian-archive-keyring e2fsprogs kmod xz-utils
	find_mirror
	say "building the $2 image in $cache (once; a few minutes)"
	umask 022
	mkdir "$work"
	cd "$work" || exit
	echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $vm_suite main" >sources.list
	private_apt "$work" "$2" "$work/sources.list"
	add_kernel "linux-image-$2" "$1/4k"
	[[ $2 != arm64 ]] || add_kernel linux-image-arm64-16k "$1/16k"
	apt-get "${apt_options[@]}" --download-only install '?essential' "${vm_packages[@]}" >&2
	unpack_packages
	PATH=$PATH:/usr/sbin:/sbin mke2fs -q -t ext4 -b 4096 -O ^has_journal -d root "$1/root.img" 8G >/dev/null
	cp "$checkout/scripts/vm.d/configure" boot
	run_machine "$work" "$1/4k" "file=${1//,/,,}/root.img" 3600 >/dev/null ||
		die "installing the image's packages failed; the log is $work/output"
	rm -rf "$work"
	say "built the image in $((SECONDS - start)) s"
}

# need_vm_image ARCH sets vm_image, and deletes the images that have lain unused for a week.
need_vm_image() {
	if [[ $1 == arm64 ]]; then need_packages cpio qemu-system-arm; else need_packages cpio qemu-system-x86; fi
	vm_image=$cache/vm-$1-$(cat "$checkout"/scripts/vm.d/{image.sh,configure} | sha256sum | cut -c1-12)
	once "$vm_image" fill_vm_image "$1"
	touch "$vm_image"
	find "$cache" -maxdepth 1 -type d -name "vm-$1-*" -mtime +7 -exec rm -rf {} +
}
