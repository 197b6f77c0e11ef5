// A stand-in for libmlx5. It refuses what the provider of rdma-core refuses, and in
// place of a ring it fills an array with the work requests that it was asked to build.
#ifndef FAKE_MLX5_H
#define FAKE_MLX5_H

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

#include <infiniband/mlx5dv.h>

enum { FAKE_ENTRIES = 64 };

struct fake_request {
	uint64_t id, addr;
	uint32_t op, flags, key, length, access;
	uint32_t object, region; // the keys of the window or list key, and of a window's region
	uint32_t count;
	struct ibv_sge entries[FAKE_ENTRIES];
	uint8_t data[sizeof(struct ibv_sge[FAKE_ENTRIES])]; // inline
};

// An adapter with one protection domain and one queue pair.
struct fake_adapter {
	struct ibv_qp_ex ex; // first, so that the two convert
	struct mlx5dv_qp_ex dv;
	struct ibv_context context;
	struct ibv_pd pd;
	struct ibv_cq cq;

	// Set by the test.
	bool no_devx, no_tags;
	int destroy_error;
	uint32_t max_wqe_bytes, max_wqe_blocks, next_key;

	uint64_t ops, dv_ops;
	uint32_t max_post, max_sges, max_inline;
	int keys;

	bool building;
	int error, setters_left;
	bool has_access, has_layout;
	uint32_t key_entries;
	uint32_t built, posted;
	struct fake_request *requests;
};

struct fake_adapter *fake_new(void);
void fake_free(struct fake_adapter *a);
void *fake_symbol(const char *name);

#endif
