# "make package" fills dist/stage and sets these variables.
name: vhost-blk-rdma
arch: ${PACKAGE_ARCH}
version: ${PACKAGE_VERSION}
version_schema: none
maintainer: ${PACKAGE_MAINTAINER}
section: admin
priority: optional
homepage: https://github.com/vhost-blk-rdma/vhost-blk-rdma
description: |
  vhost-user-blk disks for QEMU on NVMe over Fabrics
  Serves a virtual machine's disk from an NVMe-oF target, moving data by RDMA
  straight to and from guest memory. It also speaks NVMe/TCP and serves files.
depends:
  - libc6 (>= ${PACKAGE_LIBC})
  - libibverbs1
  - librdmacm1
  - ibverbs-providers
  - systemd | systemd-standalone-sysusers
  - systemd | systemd-standalone-tmpfiles
suggests:
  - libvirt-clients
contents:
  - src: dist/stage/usr
    dst: /usr
    type: tree
  # Not a configuration file: it must go when the program does.
  - src: dist/stage/etc/libvirt/hooks/qemu.d/vhost-blk-rdma
    dst: /etc/libvirt/hooks/qemu.d/vhost-blk-rdma
scripts:
  postinstall: packaging/postinst
  preremove: packaging/prerm
  postremove: packaging/postrm
