# Installing and packaging. The Makefile includes this.

PREFIX ?= /usr/local
export PREFIX DESTDIR

.PHONY: install uninstall package

# Under sudo, Go is often not on PATH: install what "make build" left.
install: $(if $(and $(SUDO_USER),$(wildcard bin/vhost-blk-rdma)),,build)
	packaging/install

uninstall:
	packaging/install --remove

package: build
	COMMIT=$(COMMIT) packaging/package
