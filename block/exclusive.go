package block

// Exclusive is a Device that lets one VM write at a time. It takes the right to
// write at [Starter.Start], holds requests until it has it, and gives it up at
// Stop. These methods tell it whose requests they are.
type Exclusive interface {
	// Attach is called once for each front end, before its first Start or Settle.
	Attach(c Client)
	// Detach ends an attachment. It is called with no request open, and before the
	// last Stop if the rings were still running. If restarting is set, this process
	// is exiting and the VM waits for the next one; otherwise the VM has gone.
	Detach(restarting bool)
}

// Client describes the VM behind a front end.
type Client struct {
	// Resumed says that the VM was using the disk before this connection, so it
	// may have cached what the disk held then.
	Resumed bool
	// Migrated says that it has used the disk, but not through this socket: it has
	// arrived in a migration, or was restored. It counts only if Resumed is false.
	Migrated bool
	// Run is the [Fencer.Run] of the process that served it last; 0 if unknown.
	Run uint64
	// Token is the last that a device gave this VM, in any process; 0 if none did.
	Token uint64
	// SetToken gives it one. It does not block, and any goroutine may call it at any
	// time. It may be nil.
	SetToken func(uint64)
	// ReadOnly says that it is not allowed to write.
	ReadOnly bool
	// Gone tells whether the front end has hung up. It costs one system call, and
	// any goroutine may call it at any time. It may be nil.
	Gone func() bool
	// Lost is called when the device learns that somebody else may have written the disk
	// since this VM did, and before the VM does any more I/O. It does not block, and any
	// goroutine may call it at any time. It may be nil.
	Lost func()
}
