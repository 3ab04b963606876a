/* What the backend needs of NVIDIA's libraries, where UCX's CUDA module has loaded them. The
 * library's own binding of CUDA is hidden from plugins, and UCX needs these calls on threads and at
 * times when the library has entered no context. */
#ifndef KVF_UCX_NVIDIA_H
#define KVF_UCX_NVIDIA_H

#include "backends/ucx/reach.h"
#include "device/cuda/driver.h"

/* All NULL until nvidia_find() succeeds. The calls below then do nothing. */
struct nvidia {
    cuda_result (*context_current)(cuda_context *);
    cuda_result (*context_push)(cuda_context);
    cuda_result (*context_pop)(cuda_context *);
    cuda_result (*exchange_capture_mode)(unsigned *);
    cuda_result (*pointer_attributes)(unsigned, unsigned *, void **, cuda_address);
};

/* These two use the library only if it is loaded already. */
void nvidia_find(struct nvidia *nvidia);
struct fabric nvidia_fabric(void); /* none, unless all of this host's GPUs are in one */

cuda_context nvidia_context(const struct nvidia *nvidia);
bool nvidia_has_fabric_handle(const struct nvidia *nvidia, uint64_t address);

/* UCX's cuda_ipc calls CUDA on whichever thread drives it. Within a scope those calls cannot spoil
 * a graph that is being captured, and the context, unless it is NULL, is current. */
struct nvidia_scope {
    const struct nvidia *nvidia; /* NULL: nothing to undo */
    unsigned capture_mode;
    bool pushed;
};
struct nvidia_scope nvidia_enter(const struct nvidia *nvidia, cuda_context context);
void nvidia_leave(struct nvidia_scope scope);

/* The calling thread's contexts, from the top of its stack. */
struct nvidia_stack {
    size_t count;
    cuda_context contexts[16];
};
void nvidia_hide_contexts(const struct nvidia *nvidia, struct nvidia_stack *stack_out);
void nvidia_restore_contexts(const struct nvidia *nvidia, const struct nvidia_stack *stack);

#endif
