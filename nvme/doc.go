// Package nvme is an NVMe over Fabrics host for one namespace, on any transport.
//
// [Open] connects a controller on each path and returns a [Host], which is a
// [block.Device]. One control loop per path owns that path's admin queue: it
// connects, keeps the controller alive, follows its events, and reconnects. Each
// worker owns one I/O queue per path, and learns of changes through one atomic
// pointer that it reads once per batch.
//
// When a controller is lost, in this order:
//
//  1. every worker lets go of its queue, and lists the writes that were open;
//  2. the control loop closes the queues, which shuts the NIC out of guest memory;
//  3. it raises a fence over each listed write, and stores the fences;
//  4. the workers send their requests again, on the best path that is left.
//
// A fence holds later writes to its blocks until the lost controller can no longer
// execute the old one. The fence loop finds out when that is.
//
// One VM writes a volume at a time. From [Host.Start] to [Host.Stop] the claim loop
// holds a lock on this host and, if it can, a reservation on the target. While it does
// not, the workers see no path, and requests wait.
package nvme
