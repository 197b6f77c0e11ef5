# shellcheck shell=bash disable=SC2154 # common.sh sets checkout.
# The last release, against which tests check upgrade, rollback and migration.

released_commit=af1661a

# build_released FILE builds it from the git history.
build_released() (
	tree=$(mktemp -d) || exit
	trap 'rm -rf "$tree"' EXIT
	say "building the last release, $released_commit (once)"
	git -C "$checkout" archive "$released_commit" | tar -x -C "$tree" &&
		go -C "$tree" build -buildvcs=false -trimpath -ldflags "-w -X main.commit=$released_commit" -o built ./cmd/vhost-blk-rdma &&
		mkdir -p "${1%/*}" && mv "$tree/built" "$1.$$" && mv "$1.$$" "$1"
)

# copy_released FILE copies the one that VBR_RELEASED_BINARY names, or else our build.
copy_released() {
	local built=$checkout/bin/test/vhost-blk-rdma-$released_commit
	[[ -n ${VBR_RELEASED_BINARY-} || -x $built ]] || build_released "$built" || return
	cp -- "${VBR_RELEASED_BINARY:-$built}" "$1"
}
