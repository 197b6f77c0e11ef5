// What Go cannot call itself: inline functions and macros of libibverbs, and
// anything that fills in a union. Functions that return int return an errno.
#ifndef VBR_BATCH_H
#define VBR_BATCH_H

#include <stdint.h>
#include <stdlib.h>

#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

// How long a peer waits before it repeats a request that found us not ready: 0.64 ms.
// That is how mlx5 answers while it faults a page in.
enum { VBR_RNR_TIMER = 12 };

struct vbr_work {
	uint64_t id, addr;
	uintptr_t window, region;
	uint32_t key, length, access;
	uint8_t op, flags, count;
	struct ibv_sge parts[5];
};

struct vbr_receive {
	uint64_t id;
	struct ibv_sge part;
};

struct vbr_region {
	uintptr_t handle;
	uint32_t lkey, rkey;
};

// These take their queue as a number, since cgo would check a pointer on each call.
int vbr_post(uintptr_t qp, struct vbr_receive *receives, int nreceives, struct vbr_work *sends, int nsends);
int vbr_poll(uintptr_t cq, struct ibv_wc *done, int n);

int vbr_arm(struct ibv_cq *cq, int armed);

int vbr_register(struct ibv_pd *pd, uintptr_t addr, size_t length, unsigned access, struct vbr_region *out);
int vbr_deregister(uintptr_t region);
int vbr_prefetch(struct ibv_pd *pd, uint64_t addr, uint32_t length, uint32_t lkey);
struct ibv_mw *vbr_alloc_window(struct ibv_pd *pd);
int vbr_free_window(struct ibv_mw *mw);

int vbr_query_device(struct ibv_context *context, struct ibv_device_attr_ex *attr);
int vbr_query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr);
ssize_t vbr_query_gids(struct ibv_context *context, struct ibv_gid_entry *entries, size_t n);
void vbr_tag(struct ibv_qp *qp, uintptr_t tag);
int vbr_next_event(struct ibv_context *context, int *type, int *port, uintptr_t *tag);
int vbr_join(struct ibv_qp *qp, uint32_t peer, uint8_t port, int gid_index, uint16_t pkey_index, enum ibv_mtu mtu);
const void *vbr_private_data(struct rdma_cm_event *event, int *length);

#endif
