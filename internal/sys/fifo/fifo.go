// Package fifo is a queue that stops allocating once it has reached its size.
package fifo

// Queue holds values in order of arrival. The zero value is empty.
type Queue[T any] struct {
	items []T
	head  int
}

// Len is the number of values.
func (q *Queue[T]) Len() int { return len(q.items) - q.head }

// Push adds a value at the end.
func (q *Queue[T]) Push(value T) {
	q.makeRoom(1)
	q.items = append(q.items, value)
}

// PushAll adds values at the end.
func (q *Queue[T]) PushAll(values []T) {
	q.makeRoom(len(values))
	q.items = append(q.items, values...)
}

// makeRoom slides down only when half is spent, which keeps the cost of a value constant.
func (q *Queue[T]) makeRoom(n int) {
	if len(q.items)+n > cap(q.items) && 2*q.head >= len(q.items) {
		q.items, q.head = q.items[:copy(q.items, q.items[q.head:])], 0
	}
}

// Pop removes the oldest value, of which there must be one.
func (q *Queue[T]) Pop() T {
	q.head++
	return q.items[q.head-1]
}

// Drop removes the n oldest values, of which there must be as many.
func (q *Queue[T]) Drop(n int) { q.head += n }

// Drain moves the oldest values into dst, and returns their number.
func (q *Queue[T]) Drain(dst []T) int {
	n := copy(dst, q.items[q.head:])
	q.head += n
	return n
}

// At returns the value that has i others before it.
func (q *Queue[T]) At(i int) T { return q.items[q.head+i] }
