package settings

import "slices"

// addressOptions are the options with which nvme-cli names a target, as flagName spells them.
var addressOptions = []string{"t", "transport", "trtype", "a", "traddr", "s", "trsvcid", "n", "nqn", "subnqn", "subsysnqn"}

// URLHint says what to write in place of an option with which nvme-cli names a
// target. It is empty for any other name.
func URLHint(name string) string {
	if !slices.Contains(addressOptions, flagName(name)) {
		return ""
	}
	return "nvme-cli's transport, traddr, trsvcid and nqn make up one target URL here: nvme+rdma://TRADDR:TRSVCID/NQN or nvme+tcp://TRADDR:TRSVCID/NQN"
}
