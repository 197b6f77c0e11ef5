#include <errno.h>
#include <string.h>

#include "library.h"

#define ADAPTER(pointer, member) ((struct fake_adapter *)((char *)(pointer)-offsetof(struct fake_adapter, member)))

struct fake_mkey {
	struct mlx5dv_mkey mkey; // first, so that the two convert
	struct fake_adapter *adapter;
	uint32_t entries;
};

static uint32_t round_up(uint32_t n, uint32_t unit)
{
	return (n + unit - 1) / unit * unit;
}

static void *refuse(int error)
{
	errno = error;
	return NULL;
}

// require keeps the first error of a batch, and tells whether there is none.
static bool require(struct fake_adapter *a, bool holds, int error)
{
	if (!holds && !a->error)
		a->error = error;
	return !a->error;
}

static void start(struct ibv_qp_ex *ex)
{
	struct fake_adapter *a = ADAPTER(ex, ex);

	a->error = a->building ? EDEADLK : 0;
	a->building = true;
	a->built = a->posted = a->setters_left = 0;
}

static int complete(struct ibv_qp_ex *ex)
{
	struct fake_adapter *a = ADAPTER(ex, ex);

	// The provider would ring the doorbell for half a request.
	if (require(a, a->building && !a->setters_left, EINVAL))
		a->posted = a->built;
	a->building = false;
	return a->error;
}

// begin returns a new request. After an error it is one that will not be posted.
static struct fake_request *begin(struct fake_adapter *a, uint32_t op, bool declared, int setters)
{
	require(a, a->building && !a->setters_left, EINVAL);
	require(a, declared, EOPNOTSUPP);
	require(a, a->built < a->max_post, ENOMEM);

	struct fake_request *r = &a->requests[a->error ? 0 : a->built++];

	memset(r, 0, offsetof(struct fake_request, entries));
	r->id = a->ex.wr_id;
	r->op = op;
	r->flags = a->ex.wr_flags & IBV_SEND_SIGNALED;
	a->setters_left = setters;
	return r;
}

static struct fake_request *begin_plain(struct ibv_qp_ex *ex, enum ibv_wr_opcode op, int setters)
{
	struct fake_adapter *a = ADAPTER(ex, ex);

	// Each operation's flag is the bit of its number.
	return begin(a, op, a->ops >> op & 1, setters);
}

// setter returns the request under construction, or NULL.
static struct fake_request *setter(struct fake_adapter *a, bool of_key)
{
	if (!require(a, a->setters_left > 0, EINVAL))
		return NULL;
	a->setters_left--;

	struct fake_request *r = &a->requests[a->built - 1];

	return require(a, (r->op == IBV_WR_DRIVER1) == of_key, EINVAL) ? r : NULL;
}

static void send_message(struct ibv_qp_ex *ex)
{
	begin_plain(ex, IBV_WR_SEND, 1);
}

static void send_invalidate(struct ibv_qp_ex *ex, uint32_t key)
{
	begin_plain(ex, IBV_WR_SEND_WITH_INV, 1)->key = key;
}

static void invalidate(struct ibv_qp_ex *ex, uint32_t key)
{
	begin_plain(ex, IBV_WR_LOCAL_INV, 0)->key = key;
}

static void aim(struct fake_request *r, uint32_t key, uint64_t addr)
{
	r->key = key;
	r->addr = addr;
}

static void rdma_read(struct ibv_qp_ex *ex, uint32_t key, uint64_t addr)
{
	aim(begin_plain(ex, IBV_WR_RDMA_READ, 1), key, addr);
}

static void rdma_write(struct ibv_qp_ex *ex, uint32_t key, uint64_t addr)
{
	aim(begin_plain(ex, IBV_WR_RDMA_WRITE, 1), key, addr);
}

static void bind_window(struct ibv_qp_ex *ex, struct ibv_mw *mw, uint32_t key, const struct ibv_mw_bind_info *range)
{
	struct fake_request *r = begin_plain(ex, IBV_WR_BIND_MW, 0);

	require(ADAPTER(ex, ex), range->length <= 1UL << 31, EOPNOTSUPP);
	aim(r, key, range->addr);
	r->object = mw->rkey;
	r->region = range->mr->lkey;
	r->length = range->length;
	r->access = range->mw_access_flags;
}

static void set_entries(struct fake_adapter *a, struct fake_request *r, size_t n, size_t most, const struct ibv_sge *entries)
{
	if (r && require(a, n <= most, ENOMEM)) {
		memcpy(r->entries, entries, n * sizeof(*entries));
		r->count = n;
	}
}

static void set_sge_list(struct ibv_qp_ex *ex, size_t n, const struct ibv_sge *entries)
{
	struct fake_adapter *a = ADAPTER(ex, ex);

	set_entries(a, setter(a, false), n, a->max_sges, entries);
}

static void set_inline_data(struct ibv_qp_ex *ex, void *data, size_t length)
{
	struct fake_adapter *a = ADAPTER(ex, ex);
	struct fake_request *r = setter(a, false);

	if (r && require(a, length <= a->max_inline, ENOMEM)) {
		memcpy(r->data, data, length);
		r->entries[0] = (struct ibv_sge){(uintptr_t)r->data, length, 0};
		r->count = 1;
		r->flags |= IBV_SEND_INLINE;
	}
}

static void configure(struct mlx5dv_qp_ex *dv, struct mlx5dv_mkey *mkey, uint8_t setters, struct mlx5dv_mkey_conf_attr *attr)
{
	struct fake_adapter *a = ADAPTER(dv, dv);
	struct fake_request *r = begin(a, IBV_WR_DRIVER1, a->dv_ops & MLX5DV_QP_EX_WITH_MKEY_CONFIGURE, setters);

	require(a, a->ex.wr_flags & IBV_SEND_INLINE, EOPNOTSUPP);
	require(a, !attr->comp_mask && !(attr->conf_flags & ~MLX5DV_MKEY_CONF_FLAG_RESET_SIG_ATTR), EOPNOTSUPP);
	r->object = r->key = mkey->lkey;
	a->key_entries = ((struct fake_mkey *)mkey)->entries;
	a->has_access = a->has_layout = false;
}

static void set_access(struct mlx5dv_qp_ex *dv, uint32_t access)
{
	const uint32_t known = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
	struct fake_adapter *a = ADAPTER(dv, dv);
	struct fake_request *r = setter(a, true);

	if (r && require(a, !(access & ~known) && !a->has_access, EINVAL))
		r->access = access;
	a->has_access = true;
}

static void set_layout(struct mlx5dv_qp_ex *dv, uint16_t n, const struct ibv_sge *entries)
{
	struct fake_adapter *a = ADAPTER(dv, dv);
	uint32_t room = (a->max_inline + 4) / sizeof(*entries);

	require(a, !a->has_layout, EINVAL);
	set_entries(a, setter(a, true), n, room < a->key_entries ? room : a->key_entries, entries);
	a->has_layout = true;
}

static struct ibv_qp *create_qp(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr, struct mlx5dv_qp_init_attr *dv_attr)
{
	enum { BLOCK = 64, HEADERS = 192 }; // those of a request that changes a key
	struct fake_adapter *a = ADAPTER(context, context);
	uint32_t with_data = HEADERS + round_up(4 + attr->cap.max_inline_data, 16);
	uint32_t with_sges = HEADERS + attr->cap.max_send_sge * sizeof(struct ibv_sge);
	uint32_t wqe = round_up(with_data > with_sges ? with_data : with_sges, BLOCK), ring = BLOCK;

	while (ring < attr->cap.max_send_wr * wqe)
		ring *= 2;
	if (!(attr->comp_mask & IBV_QP_INIT_ATTR_PD) || attr->pd != &a->pd || attr->send_cq != &a->cq || attr->recv_cq != &a->cq ||
	    attr->qp_type != IBV_QPT_RC || wqe > a->max_wqe_bytes || ring / BLOCK > a->max_wqe_blocks)
		return refuse(EINVAL);

	a->ops = attr->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS ? attr->send_ops_flags : 0;
	a->dv_ops = dv_attr->comp_mask & MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS ? dv_attr->send_ops_flags : 0;
	a->max_post = ring / wqe;
	a->max_sges = attr->cap.max_send_sge;
	a->max_inline = wqe - HEADERS - 4;
	if (!(a->requests = malloc(a->max_post * sizeof(*a->requests))))
		return refuse(ENOMEM);
	return &a->ex.qp_base;
}

static struct ibv_qp_ex *to_qp_ex(struct ibv_qp *qp)
{
	return (struct ibv_qp_ex *)qp;
}

static struct mlx5dv_qp_ex *to_dv_qp(struct ibv_qp_ex *ex)
{
	return &ADAPTER(ex, ex)->dv;
}

static bool is_supported(struct ibv_device *device)
{
	return true;
}

static struct mlx5dv_mkey *create_mkey(struct mlx5dv_mkey_init_attr *attr)
{
	// The provider would make a key without these, and the adapter then fail its requests.
	const uint32_t needed =
		MLX5DV_MKEY_INIT_ATTR_FLAGS_INDIRECT | MLX5DV_MKEY_INIT_ATTR_FLAGS_REMOTE_INVALIDATE | MLX5DV_MKEY_INIT_ATTR_FLAGS_UPDATE_TAG;
	struct fake_adapter *a = ADAPTER(attr->pd, pd);
	struct fake_mkey *key;

	if (attr->create_flags != needed || a->no_tags)
		return refuse(EOPNOTSUPP);
	if (a->no_devx)
		return refuse(EINVAL);
	if (!(key = malloc(sizeof(*key))))
		return refuse(ENOMEM);
	attr->max_entries = round_up(attr->max_entries, 4);
	*key = (struct fake_mkey){{a->next_key, a->next_key}, a, attr->max_entries};
	a->keys++;
	return &key->mkey;
}

static int destroy_mkey(struct mlx5dv_mkey *mkey)
{
	struct fake_adapter *a = ((struct fake_mkey *)mkey)->adapter;

	// EIO comes from a device that is gone, whose keys the kernel has destroyed.
	if (!a->destroy_error || a->destroy_error == EIO)
		a->keys--;
	if (!a->destroy_error)
		free(mkey);
	return a->destroy_error;
}

struct fake_adapter *fake_new(void)
{
	struct fake_adapter *a = calloc(1, sizeof(*a));

	if (!a)
		abort();
	a->pd.context = a->cq.context = a->ex.qp_base.context = &a->context;
	a->ex.wr_start = start;
	a->ex.wr_complete = complete;
	a->ex.wr_send = send_message;
	a->ex.wr_send_inv = send_invalidate;
	a->ex.wr_local_inv = invalidate;
	a->ex.wr_rdma_read = rdma_read;
	a->ex.wr_rdma_write = rdma_write;
	a->ex.wr_bind_mw = bind_window;
	a->ex.wr_set_sge_list = set_sge_list;
	a->ex.wr_set_inline_data = set_inline_data;
	a->dv.wr_mkey_configure = configure;
	a->dv.wr_set_mkey_access_flags = set_access;
	a->dv.wr_set_mkey_layout_list = set_layout;
	return a;
}

void fake_free(struct fake_adapter *a)
{
	free(a->requests);
	free(a);
}

// The compiler checks each function against the library's own declaration.
#define OFFER(symbol, function)                         \
	if (!strcmp(name, #symbol)) {                   \
		typeof(symbol) *checked = function;     \
		return checked;                         \
	}

void *fake_symbol(const char *name)
{
	OFFER(mlx5dv_is_supported, is_supported)
	OFFER(mlx5dv_create_qp, create_qp)
	OFFER(ibv_qp_to_qp_ex, to_qp_ex)
	OFFER(mlx5dv_qp_ex_from_ibv_qp_ex, to_dv_qp)
	OFFER(mlx5dv_create_mkey, create_mkey)
	OFFER(mlx5dv_destroy_mkey, destroy_mkey)
	return NULL;
}
