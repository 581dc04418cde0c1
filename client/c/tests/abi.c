// The released ABI of libnpud.so.1. This file compiles only if npud.h still has all of it.
// Add each new constant, field and function here. Never change or remove a line.

#include <npud.h>

#define VALUE(name, value) _Static_assert(name == value, #name)
#define TYPE(name, type) _Static_assert(_Generic((name)0, type: 1, default: 0), #name)
#define FIELD(owner, offset, type, name)                                                   \
  _Static_assert(offsetof(owner, name) == offset &&                                        \
                     _Generic(((owner *)0)->name, type: 1, default: 0),                    \
                 #owner "." #name)
// A struct that has no `struct_size` cannot grow.
#define FIXED_SIZE(name, size) _Static_assert(sizeof(name) == size, #name)

VALUE(NPUD_OK, 0);
VALUE(NPUD_NOT_FOUND, 1);
VALUE(NPUD_ALREADY_EXISTS, 2);
VALUE(NPUD_OUT_OF_RANGE, 3);
VALUE(NPUD_INVALID_ARGUMENT, 4);
VALUE(NPUD_PERMISSION_DENIED, 5);
VALUE(NPUD_FAILED_PRECONDITION, 6);
VALUE(NPUD_RESOURCE_EXHAUSTED, 7);
VALUE(NPUD_DEADLINE_EXCEEDED, 8);
VALUE(NPUD_ABORTED, 9);
VALUE(NPUD_CANCELLED, 10);
VALUE(NPUD_UNAVAILABLE, 11);
VALUE(NPUD_UNIMPLEMENTED, 12);
VALUE(NPUD_LOCAL_RUNTIME, 13);
VALUE(NPUD_INTERNAL, 14);
VALUE(NPUD_MEMORY_LOST, 15);
VALUE(NPUD_FOREVER, -1);
VALUE(NPUD_SHAREABLE, 1);
VALUE(NPUD_EXPOSE_PAGES, 2);
VALUE(NPUD_ACCEPT_CHANGED, 4);
VALUE(NPUD_LEAVE_PARKED, 8);
VALUE(NPUD_REPLACE, 32);
VALUE(NPUD_FORCE, 16);
VALUE(NPUD_SIGNAL_SET, 1);
VALUE(NPUD_SIGNAL_ADD, 2);
VALUE(NPUD_CMP_EQ, 1);
VALUE(NPUD_CMP_NE, 2);
VALUE(NPUD_CMP_GT, 3);
VALUE(NPUD_CMP_GE, 4);
VALUE(NPUD_CMP_LT, 5);
VALUE(NPUD_CMP_LE, 6);
VALUE(NPUD_ANY, 1);
VALUE(NPUD_ALL, 2);
VALUE(NPUD_USER, 1);
VALUE(NPUD_GROUP, 2);
VALUE(NPUD_LEASE, 3);
VALUE(NPUD_USE, 1);
VALUE(NPUD_ATTACH, 2);

TYPE(npud_status, int32_t);
TYPE(npud_grantee, uint32_t);
TYPE(npud_access, uint32_t);
TYPE(npud_signal_op, uint32_t);
TYPE(npud_comparison, uint32_t);
TYPE(npud_quorum, uint32_t);

FIELD(npud_connect_options, 0, size_t, struct_size);
FIELD(npud_connect_options, 8, const char *, tls_ca);
FIELD(npud_connect_options, 16, const char *, tls_cert);
FIELD(npud_connect_options, 24, const char *, tls_key);
FIELD(npud_connect_options, 32, const char *, tls_name);

FIELD(npud_client_info, 0, size_t, struct_size);
FIELD(npud_client_info, 8, uint64_t, lease);
FIELD(npud_client_info, 16, const char *, user);
FIELD(npud_client_info, 24, const char *, daemon_version);
FIELD(npud_client_info, 32, uint64_t, has_keepers);

FIELD(npud_name, 0, const char *, name);
FIELD(npud_name, 8, const char *, name_space);
FIELD(npud_name, 16, const char *, owner);
FIXED_SIZE(npud_name, 24);

FIELD(npud_buffer_info, 0, size_t, struct_size);
FIELD(npud_buffer_info, 8, uint64_t, id);
FIELD(npud_buffer_info, 16, uint64_t, size);
FIELD(npud_buffer_info, 24, uint64_t, physical_device);

FIELD(npud_grant, 0, npud_grantee, grantee);
FIELD(npud_grant, 4, npud_access, access);
FIELD(npud_grant, 8, uint64_t, id);
FIXED_SIZE(npud_grant, 16);

FIELD(npud_memory_info, 0, size_t, struct_size);
FIELD(npud_memory_info, 8, void *, address);
FIELD(npud_memory_info, 16, uint64_t, size);
FIELD(npud_memory_info, 24, int32_t, device);
FIELD(npud_memory_info, 28, uint32_t, physical_device);

FIELD(npud_publish_options, 0, size_t, struct_size);
FIELD(npud_publish_options, 8, const npud_name *, name);
FIELD(npud_publish_options, 16, const npud_grant *, grants);
FIELD(npud_publish_options, 24, size_t, grant_count);
FIELD(npud_publish_options, 32, uint64_t, flags);

FIELD(npud_condition, 0, npud_buffer *, buffer);
FIELD(npud_condition, 8, uint64_t, offset);
FIELD(npud_condition, 16, npud_comparison, comparison);
FIELD(npud_condition, 20, int32_t, value);
FIXED_SIZE(npud_condition, 24);

FIELD(npud_outcome, 0, uint32_t, is_satisfied);
FIELD(npud_outcome, 4, int32_t, value);
FIXED_SIZE(npud_outcome, 8);

FIELD(npud_set_options, 0, size_t, struct_size);
FIELD(npud_set_options, 8, const char *, fingerprint);
FIELD(npud_set_options, 16, int64_t, wait_ms);
FIELD(npud_set_options, 24, uint64_t, flags);

FIELD(npud_set_info, 0, size_t, struct_size);
FIELD(npud_set_info, 8, const char *, fingerprint);
FIELD(npud_set_info, 16, uint64_t, version);
FIELD(npud_set_info, 24, uint64_t, size);
FIELD(npud_set_info, 32, size_t, tensor_count);
FIELD(npud_set_info, 40, size_t, metadata_count);
FIELD(npud_set_info, 48, size_t, buffer_count);
FIELD(npud_set_info, 56, uint64_t, changed_tensors);
FIELD(npud_set_info, 64, uint32_t, is_parked);
FIELD(npud_set_info, 68, uint32_t, outlives_daemon);

FIELD(npud_tensor, 0, size_t, struct_size);
FIELD(npud_tensor, 8, const char *, name);
FIELD(npud_tensor, 16, const char *, dtype);
FIELD(npud_tensor, 24, size_t, rank);
FIELD(npud_tensor, 32, const int64_t *, shape);
FIELD(npud_tensor, 40, const int64_t *, strides);
FIELD(npud_tensor, 48, void *, address);
FIELD(npud_tensor, 56, uint64_t, size);
FIELD(npud_tensor, 64, uint64_t, offset);
FIELD(npud_tensor, 72, uint32_t, buffer_index);
FIELD(npud_tensor, 76, int32_t, format);
FIELD(npud_tensor, 80, int32_t, device);
FIELD(npud_tensor, 84, int32_t, physical_device);

FIELD(npud_metadata, 0, size_t, struct_size);
FIELD(npud_metadata, 8, const char *, key);
FIELD(npud_metadata, 16, const char *, value);
FIELD(npud_metadata, 24, size_t, value_size);

FIELD(npud_draft_options, 0, size_t, struct_size);
FIELD(npud_draft_options, 8, const char *, fingerprint);
FIELD(npud_draft_options, 16, int64_t, wait_ms);
FIELD(npud_draft_options, 24, uint64_t, flags);

FIELD(npud_new_tensor, 0, size_t, struct_size);
FIELD(npud_new_tensor, 8, const char *, name);
FIELD(npud_new_tensor, 16, const char *, dtype);
FIELD(npud_new_tensor, 24, size_t, rank);
FIELD(npud_new_tensor, 32, const int64_t *, shape);
FIELD(npud_new_tensor, 40, const int64_t *, strides);
FIELD(npud_new_tensor, 48, uint64_t, size);
FIELD(npud_new_tensor, 56, uint32_t, has_format);
FIELD(npud_new_tensor, 60, int32_t, format);

const char *npud_version(void);
const char *npud_error_message(void);
const char *npud_error_reason(void);
const char *npud_error_detail(const char *);
npud_status npud_use_acl_config(const char *);
npud_status npud_connect(const char *, const npud_connect_options *, npud_client **);
npud_status npud_reconnect(npud_client *, int64_t, npud_client **);
npud_status npud_client_get_info(npud_client *, npud_client_info *);
npud_status npud_client_watch(npud_client *, int64_t);
npud_status npud_client_close(npud_client *);
npud_status npud_buffer_allocate(npud_client *, int32_t, uint64_t, uint64_t, npud_buffer **);
npud_status npud_buffer_open(npud_client *, uint64_t, npud_buffer **);
npud_status npud_buffer_lookup(npud_client *, const npud_name *, int64_t, npud_buffer **);
npud_status npud_buffer_get_info(npud_buffer *, npud_buffer_info *);
npud_status npud_buffer_write(npud_buffer *, uint64_t, const void *, size_t);
npud_status npud_buffer_read(npud_buffer *, uint64_t, void *, size_t);
npud_status npud_buffer_grant(npud_buffer *, const npud_grant *);
npud_status npud_buffer_revoke(npud_buffer *, npud_grantee, uint64_t);
npud_status npud_buffer_close(npud_buffer *);
npud_status npud_buffer_attach(npud_buffer *, npud_mapping **);
npud_status npud_mapping_get_info(npud_mapping *, npud_memory_info *);
npud_status npud_mapping_watch(npud_mapping *, int64_t);
npud_status npud_mapping_open_loss_fd(npud_mapping *, int *);
npud_status npud_mapping_close(npud_mapping *);
npud_status npud_publish(npud_client *, int32_t, void *, uint64_t, const npud_publish_options *,
                         npud_publication **);
npud_status npud_publish_new(npud_client *, int32_t, uint64_t, const npud_publish_options *,
                             npud_publication **);
npud_status npud_publication_get_info(npud_publication *, npud_memory_info *);
npud_status npud_publication_open_buffer(npud_publication *, npud_buffer **);
npud_status npud_publication_grant(npud_publication *, const npud_grant *);
npud_status npud_publication_revoke(npud_publication *, npud_grantee, uint64_t);
npud_status npud_publication_withdraw(npud_publication *, int64_t);
npud_status npud_publication_close(npud_publication *);
npud_status npud_signal(npud_buffer *, uint64_t, npud_signal_op, int32_t, const char *);
npud_status npud_fetch(npud_buffer *, uint64_t, int32_t *);
npud_status npud_wait(npud_buffer *, uint64_t, npud_comparison, int32_t, int64_t, int32_t *);
npud_status npud_wait_many(const npud_condition *, size_t, npud_quorum, int64_t, npud_outcome *);
npud_status npud_set_attach(npud_client *, const npud_name *, const npud_set_options *,
                            npud_set **);
npud_status npud_set_lookup(npud_client *, const npud_name *, const npud_set_options *,
                            npud_set **);
npud_status npud_set_watch(npud_set *, int64_t);
npud_status npud_set_open_loss_fd(npud_set *, int *);
npud_status npud_set_wait_superseded(npud_set *, int64_t);
npud_status npud_set_close(npud_set *);
npud_status npud_set_get_info(npud_set *, npud_set_info *);
npud_status npud_set_get_tensor(npud_set *, size_t, npud_tensor *);
npud_status npud_set_find_tensor(npud_set *, const char *, npud_tensor *);
npud_status npud_set_get_metadata(npud_set *, size_t, npud_metadata *);
npud_status npud_set_find_metadata(npud_set *, const char *, npud_metadata *);
npud_status npud_set_open_buffer(npud_set *, uint32_t, npud_buffer **);
npud_status npud_draft_begin(npud_client *, const npud_name *, const npud_draft_options *,
                             npud_draft **);
npud_status npud_draft_add_tensor(npud_draft *, const npud_new_tensor *, size_t *);
npud_status npud_draft_allocate(npud_draft *, int32_t);
npud_status npud_draft_write(npud_draft *, size_t, uint64_t, const void *, size_t);
npud_status npud_draft_attach(npud_draft *);
npud_status npud_draft_get_tensor(npud_draft *, size_t, npud_tensor *);
npud_status npud_draft_put_metadata(npud_draft *, const char *, const char *);
npud_status npud_draft_commit(npud_draft *, const npud_grant *, size_t);
npud_status npud_draft_close(npud_draft *);
npud_status npud_set_grant(npud_set *, const npud_grant *);
npud_status npud_set_revoke(npud_set *, npud_grantee, uint64_t);
npud_status npud_set_verify(npud_client *, const npud_name *, uint64_t *);
npud_status npud_set_park(npud_client *, const npud_name *);
npud_status npud_set_evict(npud_client *, const npud_name *, int64_t, uint64_t);
