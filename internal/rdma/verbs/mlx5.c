#include <errno.h>

#include "mlx5.h"

int vbr_mlx5_drives(struct vbr_mlx5 *lib, struct ibv_device *device)
{
	return lib->is_supported(device);
}

int vbr_mlx5_create_qp(struct vbr_mlx5 *lib, struct ibv_pd *pd, struct ibv_cq *cq, struct ibv_qp_cap cap, struct vbr_mlx5_qp *out)
{
	// The provider takes the room for a list from that for inline data, and adds its four-byte header.
	cap.max_inline_data = VBR_LIST_ENTRIES * sizeof(struct ibv_sge) - 4;

	struct ibv_qp_init_attr_ex attr = {
		.send_cq = cq,
		.recv_cq = cq,
		.cap = cap,
		.qp_type = IBV_QPT_RC,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.pd = pd,
		.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_INV | IBV_QP_EX_WITH_RDMA_WRITE |
				  IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV,
	};
	struct mlx5dv_qp_init_attr dv_attr = {
		.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS,
		.send_ops_flags = MLX5DV_QP_EX_WITH_MKEY_CONFIGURE,
	};

	out->qp = lib->create_qp(pd->context, &attr, &dv_attr);
	if (!out->qp)
		return errno ? errno : EIO;
	out->ex = lib->to_qp_ex(out->qp);
	out->dv = lib->to_dv_qp(out->ex);
	return 0;
}

struct vbr_list_key *vbr_mlx5_create_key(struct vbr_mlx5 *lib, struct ibv_pd *pd)
{
	struct mlx5dv_mkey_init_attr attr = {
		.pd = pd,
		.create_flags = MLX5DV_MKEY_INIT_ATTR_FLAGS_INDIRECT | MLX5DV_MKEY_INIT_ATTR_FLAGS_REMOTE_INVALIDATE |
				MLX5DV_MKEY_INIT_ATTR_FLAGS_UPDATE_TAG,
		.max_entries = VBR_LIST_ENTRIES,
	};
	struct vbr_list_key *key = malloc(sizeof(*key));

	if (key && !(key->mkey = lib->create_mkey(&attr))) {
		free(key); // which keeps errno
		return NULL;
	}
	return key;
}

int vbr_mlx5_destroy_key(struct vbr_mlx5 *lib, struct vbr_list_key *key)
{
	int err = lib->destroy_mkey(key->mkey);

	// That is the answer of a removed device, for ever. libibverbs takes it for success, but libmlx5 does not.
	if (err && err != EIO)
		return err;
	free(key);
	return 0;
}

static void configure(struct vbr_mlx5_qp q, struct vbr_work *in)
{
	struct vbr_list_key *key = (struct vbr_list_key *)in->window;
	struct mlx5dv_mkey_conf_attr attr = {0};
	enum { SETTERS = 2 };

	// The provider reads the new tag from here.
	key->mkey->lkey = key->mkey->rkey = in->key;
	q.ex->wr_flags |= IBV_SEND_INLINE;
	mlx5dv_wr_mkey_configure(q.dv, key->mkey, SETTERS, &attr);
	mlx5dv_wr_set_mkey_access_flags(q.dv, in->access);
	mlx5dv_wr_set_mkey_layout_list(q.dv, in->count, key->entries);
}

static void bind_window(struct ibv_qp_ex *ex, struct vbr_work *in)
{
	struct ibv_mw *mw = (struct ibv_mw *)in->window;
	struct ibv_mw_bind_info range = {(struct ibv_mr *)in->region, in->addr, in->length, in->access};

	ibv_wr_bind_mw(ex, mw, in->key, &range);
	mw->rkey = in->key;
}

static void build(struct vbr_mlx5_qp q, struct vbr_work *in)
{
	q.ex->wr_id = in->id;
	q.ex->wr_flags = in->flags & IBV_SEND_SIGNALED;
	switch (in->op) {
	case IBV_WR_DRIVER1:
		configure(q, in);
		return;
	case IBV_WR_BIND_MW:
		bind_window(q.ex, in);
		return;
	case IBV_WR_LOCAL_INV:
		ibv_wr_local_inv(q.ex, in->key);
		return;
	case IBV_WR_SEND:
		ibv_wr_send(q.ex);
		break;
	case IBV_WR_SEND_WITH_INV:
		ibv_wr_send_inv(q.ex, in->key);
		break;
	case IBV_WR_RDMA_READ:
		ibv_wr_rdma_read(q.ex, in->key, in->addr);
		break;
	case IBV_WR_RDMA_WRITE:
		ibv_wr_rdma_write(q.ex, in->key, in->addr);
		break;
	}
	if (in->flags & IBV_SEND_INLINE)
		ibv_wr_set_inline_data(q.ex, (void *)in->parts[0].addr, in->parts[0].length);
	else
		ibv_wr_set_sge_list(q.ex, in->count, in->parts);
}

int vbr_mlx5_post(struct vbr_mlx5_qp q, struct vbr_receive *receives, int nreceives, struct vbr_work *sends, int nsends)
{
	int err = vbr_post((uintptr_t)q.qp, receives, nreceives, NULL, 0);

	if (err || !nsends)
		return err;
	ibv_wr_start(q.ex);
	for (int i = 0; i < nsends; i++)
		build(q, &sends[i]);
	return ibv_wr_complete(q.ex);
}
