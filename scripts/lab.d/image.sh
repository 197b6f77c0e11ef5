# shellcheck shell=bash
# Keeps the lab image in the cache. Source it after common.sh.

recipe=${checkout:?}/scripts/lab.d/build-image
image=${cache:?}/image-$(sha256sum <"$recipe" | cut -c1-12)

# debian_mirror prints the mirror that this host's apt uses for Debian itself.
debian_mirror() {
	# shellcheck disable=SC2016 # apt expands the field.
	apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' 2>/dev/null | sed -n 1p
}

# find_mirror sets mirror.
find_mirror() {
	mirror=${VBR_MIRROR:-$(debian_mirror || true)}
	if [[ -z $mirror ]] && command -v apt-get >/dev/null; then
		as_root apt-get -qq update >&2 || true
		mirror=$(debian_mirror)
	fi
	[[ -n $mirror ]] || die "apt knows no Debian mirror here; set VBR_MIRROR to the URL of one"
}

# prune_images keeps this image and the one used last, so that moving between
# two branches does not rebuild each time.
prune_images() {
	local old
	find "$cache" -maxdepth 1 -name 'image-*' ! -name "${image##*/}" -printf '%T@ %f\n' |
		sort -rn | tail -n +2 | while read -r _ old; do rm -rf "${cache:?}/$old"; done
}

# need_mirror installs what a recipe runs, and sets mirror.
need_mirror() {
	[[ $(uname -m) == x86_64 ]] || die "the lab needs an x86-64 host"
	need_packages mmdebstrap debian-archive-keyring e2fsprogs cpio xz-utils zstd
	command -v mmdebstrap >/dev/null || die "mmdebstrap is missing; install it"
	find_mirror
}

# run_recipe LOG RECIPE ARG... shows the recipe's steps, and the end of its log if it fails.
run_recipe() {
	as_root env ${http_proxy:+"http_proxy=$http_proxy"} "${@:2}" 2>&1 </dev/null | tee "$1" |
		sed -nuE 's/^step /lab: step /p; s/^I: (download|install|running)/lab:   \1/p' >&2 && return
	tail -n 20 "$1" >&2
	return 1
}

build_image() {
	local mirror work=$cache/building log=$cache/build.log start=$SECONDS
	need_mirror
	say "building the lab image in $cache (once; a minute or two, 1.2 GiB)"
	as_root rm -rf --one-file-system "$work"
	mkdir "$work"
	run_recipe "$log" "$recipe" "$work" "$mirror" "$(id -u):$(id -g)" || die "the image build failed; the whole log is in $log"
	mv "$work" "$image"
	prune_images
	say "built the image in $((SECONDS - start)) s"
}

# need_siw sets siw to the soft-iWARP module for the image's kernel, which it builds
# unless it is there. The file appears by one rename.
need_siw() {
	local lock mirror recipe=$checkout/scripts/lab.d/build-siw log=$cache/siw.log start=$SECONDS
	siw=$image/siw-$(sha256sum <"$recipe" | cut -c1-12).ko
	exec {lock}>"$image/siw.lock"
	flock -n "$lock" || { say "waiting for another build of siw" && flock "$lock"; }
	if [[ ! -f $siw ]]; then
		need_mirror
		say "building siw for the lab's kernel (once; a minute or two)"
		run_recipe "$log" "$recipe" "$image" "$mirror" "$siw" ||
			die "siw did not build; the whole log is in $log. If the mirror no longer has this kernel, delete $image"
		say "built siw in $((SECONDS - start)) s"
	fi
	exec {lock}>&-
}

# need_saved_guests AGENT sets saved_guests to a folder of guests that were
# booted on this host, for tests in the lab to resume (test/rig/saved.go).
need_saved_guests() {
	local lock
	saved_guests=$image/saved-$(cat "$1" "$checkout"/test/{guestagent/cmdline,rig/guest.go,rig/saved.go} | sha256sum | cut -c1-12)
	exec {lock}>"$image/saved.lock"
	flock "$lock"
	if [[ ! -d $saved_guests ]]; then
		say "booting and saving the test guests (once)"
		find "$image" -maxdepth 1 \( -name saving -o -name 'saved-*' -mmin +600 \) -exec rm -r {} +
		mkdir "$image/saving"
		go -C "$checkout" run ./test/rig/saveguests "$image/saving"
		mv "$image/saving" "$saved_guests"
	fi
	touch "$saved_guests"
	exec {lock}>&-
}

# need_image builds the image unless it is there. It appears by one rename, so
# a folder of that name is always complete.
need_image() {
	local lock
	if [[ ! -d $image ]]; then
		mkdir -p "$cache"
		exec {lock}>"$cache/build.lock"
		flock -n "$lock" || { say "waiting for another build of the image" && flock "$lock"; }
		[[ -d $image ]] || build_image
		exec {lock}>&-
	fi
	touch "$image"
}
