/* tensortap's C API. Generated from ffi/src by `make header`; do not edit.
 *
 * Rules that hold for every function:
 * - A NULL session is allowed, and the call does nothing. So a program runs the same with capture off.
 * - Text is NUL-terminated UTF-8. The library keeps no pointer after a call returns.
 * - Any thread may call at any time, except that nothing may use a session after tensortap_close.
 * - In a forked child, the parent's sessions do nothing.
 * - A failure is returned as a status or as NULL, and tensortap_last_error says why. It never stops the program.
 */

#ifndef TENSORTAP_H
#define TENSORTAP_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum tensortap_status {
  TENSORTAP_OK = 0,
  TENSORTAP_ERROR = 1,
} tensortap_status;

/**
 * What a tensor is to its scope.
 */
typedef enum tensortap_role {
  TENSORTAP_INPUT = 0,
  TENSORTAP_PARAMETER = 1,
  TENSORTAP_BUFFER = 2,
  TENSORTAP_OUTPUT = 3,
  TENSORTAP_GRAD_OUTPUT = 4,
  TENSORTAP_GRAD_INPUT = 5,
  TENSORTAP_PARAMETER_GRAD = 6,
} tensortap_role;

/**
 * Values for tensortap_dtype.code. They equal DLPack's.
 */
typedef enum tensortap_dtype_code {
  TENSORTAP_INT = 0,
  TENSORTAP_UINT = 1,
  TENSORTAP_FLOAT = 2,
  TENSORTAP_BFLOAT = 4,
  TENSORTAP_COMPLEX = 5,
  TENSORTAP_BOOL = 6,
  TENSORTAP_FLOAT8_E4M3FN = 10,
  TENSORTAP_FLOAT8_E5M2 = 12,
} tensortap_dtype_code;

/**
 * The values of tensortap_device.device_type that can be recorded. They equal DLPack's.
 */
typedef enum tensortap_device_type {
  TENSORTAP_CPU = 1,
  TENSORTAP_CUDA_HOST = 3,
  TENSORTAP_ROCM_HOST = 11,
  /**
   * An Ascend device, which DLPack calls kDLExtDev. Only tensortap_record_device reads it.
   */
  TENSORTAP_ASCEND = 12,
} tensortap_device_type;

/**
 * One run's capture in one process.
 */
typedef struct tensortap_session tensortap_session;

/**
 * A text argument, which the caller has promised is NULL or NUL-terminated.
 */
typedef const char *tensortap_text;

typedef struct tensortap_device {
  int32_t device_type;
  int32_t device_id;
} tensortap_device;

typedef struct tensortap_dtype {
  uint8_t code;
  /**
   * Of a whole element: 64 for a complex number of two floats, 8 for a bool.
   */
  uint8_t bits;
  /**
   * Must be 1.
   */
  uint16_t lanes;
} tensortap_dtype;

/**
 * Has the layout of DLPack's DLTensor, so a pointer to one may be cast to it.
 */
typedef struct tensortap_tensor {
  const void *data;
  struct tensortap_device device;
  int32_t ndim;
  struct tensortap_dtype dtype;
  const int64_t *shape;
  /**
   * In elements, and may be 0 or negative. NULL means row-major.
   */
  const int64_t *strides;
  uint64_t byte_offset;
} tensortap_tensor;

/**
 * A row-major tensor as ACL and ATB describe it.
 */
typedef struct tensortap_acl_tensor {
  const void *data;
  /**
   * The size of the memory at `data`. A shape that needs more is refused.
   */
  size_t bytes;
  bool on_device;
  /**
   * An aclDataType. One that tensortap does not have, such as int4, is recorded as bytes.
   */
  int32_t dtype;
  /**
   * An aclFormat. A blocked one, such as FRACTAL_NZ, is recorded as it lies, and named.
   */
  int32_t format;
  int32_t ndim;
  const int64_t *shape;
} tensortap_acl_tensor;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * Why this thread's last failed call failed, or "". Valid until the thread's next failure.
 */
const char *tensortap_last_error(void);

/**
 * The library's version, such as "0.1.0".
 */
const char *tensortap_version(void);

/**
 * Whether a scope of this name and type, begun now, would be recorded.
 * Ask before doing work that only capture needs, such as a copy from a device.
 */
bool tensortap_wants(const struct tensortap_session *session, tensortap_text name, tensortap_text type_name);

/**
 * Begins a scope: one call of a layer or an operator. Its path is the enclosing scope's, a dot, and `name`.
 * `type_name` and `file` may be NULL. Returns whether any of its tensors are wanted; end it either way.
 */
bool tensortap_scope_begin(const struct tensortap_session *session,
                           tensortap_text name,
                           tensortap_text type_name,
                           tensortap_text file,
                           uint32_t line);

/**
 * Ends this thread's innermost scope.
 */
enum tensortap_status tensortap_scope_end(const struct tensortap_session *session);

/**
 * Records a tensor of this thread's innermost scope; outside any scope, it stands alone under `name`.
 * `role` is a tensortap_role. The memory is read before the call returns, and may then be changed.
 */
enum tensortap_status tensortap_record(const struct tensortap_session *session,
                                       uint32_t role,
                                       tensortap_text name,
                                       const struct tensortap_tensor *tensor);

/**
 * As tensortap_record, and the tensor may also be on an Ascend device. `stream` is the aclrtStream on which it was
 * written. A copy is put on that stream and the call does not wait for it, so only what comes later on the same
 * stream may change or reuse the memory. Call tensortap_flush before destroying the stream or resetting the device.
 */
enum tensortap_status tensortap_record_device(const struct tensortap_session *session,
                                              uint32_t role,
                                              tensortap_text name,
                                              const struct tensortap_tensor *tensor,
                                              void *stream);

/**
 * As tensortap_record_device, from ACL's numbers for dtype and format.
 */
enum tensortap_status tensortap_record_acl(const struct tensortap_session *session,
                                           uint32_t role,
                                           tensortap_text name,
                                           const struct tensortap_acl_tensor *tensor,
                                           void *stream);

/**
 * Opens a session from a config file, from a JSON object whose keys replace the file's, or from both.
 * Either may be NULL. Returns NULL if the config is wrong. Nothing is recorded before tensortap_start.
 *
 * At level L2 under LD_PRELOAD, the file that TENSORTAP_CONFIG names gives the default session,
 * which is already started. Any other config at that level ends that session.
 */
struct tensortap_session *tensortap_open(tensortap_text config_path, tensortap_text config_json);

/**
 * The session of the config file that the environment variable TENSORTAP_CONFIG names, already started.
 * NULL if there is none. It is finished at exit, and need not be closed. A forked child gets one of its own.
 */
struct tensortap_session *tensortap_default_session(void);

/**
 * Ends the current step, waits until its files are whole, and frees the session.
 * A session that is still open at exit is finished then.
 */
void tensortap_close(struct tensortap_session *session);

/**
 * Says which rank this process is; a world_size of 0 is unknown. Call it before tensortap_start.
 * Without it, the environment variables RANK and WORLD_SIZE count, and then 0.
 */
void tensortap_set_rank(const struct tensortap_session *session, uint32_t rank, uint32_t world_size);

/**
 * Records from now on, in each step that the config selects.
 */
void tensortap_start(const struct tensortap_session *session);

/**
 * Pauses until the next tensortap_start. The step stays open.
 */
void tensortap_stop(const struct tensortap_session *session);

/**
 * Whether the session is started and this step and rank are selected.
 */
bool tensortap_is_recording(const struct tensortap_session *session);

/**
 * Ends the current step and begins the next. Steps count from 0. It waits for copies from a device,
 * and not for the files.
 */
void tensortap_step(const struct tensortap_session *session);

/**
 * Sets the number of the current step, as after resuming from a checkpoint.
 */
void tensortap_set_step(const struct tensortap_session *session, uint64_t step);

/**
 * Returns once all that was recorded so far can be read, even if the process is then killed.
 */
void tensortap_flush(const struct tensortap_session *session);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* TENSORTAP_H */
