# packaging/package runs nfpm in a folder that holds the installed files. It sets these
# variables, and fills in the libraries.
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
contents:
  - src: usr/
    dst: /usr
  # Not a configuration file: it must go when the program does.
  - src: etc/libvirt/hooks/qemu.d/vhost-blk-rdma
    dst: /etc/libvirt/hooks/qemu.d/vhost-blk-rdma
  # An .rpm owns these folders and no others. Sharing one with another package is a
  # conflict unless the modes agree.
  - {dst: /usr/share/vhost-blk-rdma, type: dir}
  - {dst: /usr/share/doc/vhost-blk-rdma, type: dir}
  - {dst: /usr/share/doc/vhost-blk-rdma/docs, type: dir}
  - {dst: /usr/share/doc/vhost-blk-rdma/docs/internals, type: dir}
scripts:
  postinstall: postinst
  preremove: prerm
  postremove: postrm
rpm:
  buildhost: localhost
overrides:
  deb:
    depends:
      - libc6 (>= ${PACKAGE_LIBC})
      - libibverbs1
      - librdmacm1
      - ibverbs-providers
      - systemd | systemd-standalone-sysusers
      - systemd | systemd-standalone-tmpfiles
    recommends:
      - qemu-utils
    suggests:
      - libvirt-clients
  rpm:
    # Distributions disagree on the packages' names, and agree on these.
    depends: [/bin/sh, /bin/bash, /usr/bin/systemd-sysusers, /usr/bin/systemd-tmpfiles, @LIBRARIES@]
    # The program loads it only for a device that needs it. RHEL has it in libibverbs.
    recommends:
      - libmlx5.so.1()(64bit)
      - /usr/bin/qemu-img
    suggests:
      - libvirt-client
