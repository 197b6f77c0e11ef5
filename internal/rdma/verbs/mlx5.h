// The calls into libmlx5 that list keys need. The library is loaded at run time.
#ifndef VBR_MLX5_H
#define VBR_MLX5_H

#include <infiniband/mlx5dv.h>

#include "batch.h"

// A list travels inside its work request, which has 832 bytes for it.
enum { VBR_LIST_ENTRIES = 52 };

struct vbr_mlx5 {
	typeof(mlx5dv_is_supported) *is_supported;
	typeof(mlx5dv_create_qp) *create_qp;
	typeof(ibv_qp_to_qp_ex) *to_qp_ex;
	typeof(mlx5dv_qp_ex_from_ibv_qp_ex) *to_dv_qp;
	typeof(mlx5dv_create_mkey) *create_mkey;
	typeof(mlx5dv_destroy_mkey) *destroy_mkey;
};

// One queue pair, as each of the three interfaces knows it.
struct vbr_mlx5_qp {
	struct ibv_qp *qp;
	struct ibv_qp_ex *ex;
	struct mlx5dv_qp_ex *dv;
};

struct vbr_list_key {
	struct mlx5dv_mkey *mkey;
	struct ibv_sge entries[VBR_LIST_ENTRIES];
};

int vbr_mlx5_drives(struct vbr_mlx5 *lib, struct ibv_device *device);
int vbr_mlx5_create_qp(struct vbr_mlx5 *lib, struct ibv_pd *pd, struct ibv_cq *cq, struct ibv_qp_cap cap, struct vbr_mlx5_qp *out);
struct vbr_list_key *vbr_mlx5_create_key(struct vbr_mlx5 *lib, struct ibv_pd *pd);
int vbr_mlx5_destroy_key(struct vbr_mlx5 *lib, struct vbr_list_key *key);
int vbr_mlx5_post(struct vbr_mlx5_qp q, struct vbr_receive *receives, int nreceives, struct vbr_work *sends, int nsends);

#endif
