# shellcheck shell=bash
# Describes work to a VM, for scripts/lab and scripts/vm. Source it after common.sh.

# shellcheck disable=SC2034 # The scripts that start QEMU read these.
{
	emulated_x86_cpu=qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt
	# A kernel fault ends the VM. The rest drops what is slow under emulation.
	kernel_options='panic=-1 oops=panic mitigations=off cryptomgr.notests no_timer_check init_on_alloc=0 audit=0 nowatchdog'
}

# quote_command ARG... prints a script that runs the command in this folder, with the
# variables named VBR_*.
quote_command() {
	local name
	for name in "${!VBR_@}"; do printf 'export %s=%q\n' "$name" "${!name}"; done
	printf 'cd %q 2>/dev/null || cd %q\nexec --' "$(pwd -P)" "${checkout:?}"
	printf ' %q' "$@"
	echo
}

# parse_test_arguments PKG... FLAG... adds to the arrays packages and flags. A flag of
# "go test" gets the name that a test binary knows it by.
parse_test_arguments() {
	local arg
	while (($#)) && [[ $1 != -* ]]; do
		if [[ -d $1 ]]; then packages+=("$(realpath -- "$1")"); else packages+=("$1"); fi
		shift
	done
	for arg; do
		[[ ! $arg =~ ^--?((v|run|skip|count|short|failfast|timeout|list|shuffle|parallel|cpu|bench|benchtime|benchmem)(=.*)?)$ ]] ||
			arg=-test.${BASH_REMATCH[1]}
		flags+=("$arg")
	done
}

# test_folders TAGS PKG... prints the folders of the packages that have tests.
test_folders() {
	local list
	list=$(go list -tags "$1" -f '{{if or .TestGoFiles .XTestGoFiles}}{{.Dir}}{{end}}' "${@:2}") || return
	[[ -n $list ]] || die "no tests in ${*:2}"
	echo "$list"
}
