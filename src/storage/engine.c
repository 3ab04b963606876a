/* The engine's threads, and the errands that take turns on them. Threads start as they are needed,
 * always one ahead, so that posting never has to start one. */
#include "storage/internal.h"
#include "sys/clock.h"
#include "sys/poller.h"
#include "sys/thread.h"

#include <sched.h>
#include <stdlib.h>

#define SPIN_NS (100 * MICROSECOND) /* after work, before the last busy thread sleeps */
#define GATE_POLL_NS (100 * MICROSECOND)

static void *serve(void *argument);

static void wake(struct storage *storage, struct hand *hand)
{
    list_remove(&hand->idle_node);
    storage->waking++;
    atomic_store(&hand->asleep, 0);
    futex_wake(&hand->asleep);
}

/* Whoever comes calls the next, if there is more to do. */
static void call_for_help(struct storage *storage)
{
    if (!storage->config.threaded)
        event_raise(storage->event_fd);
    else if (storage->has_spinner)
        atomic_fetch_add(&storage->arrivals, 1);
    else if (!storage->waking && !list_is_empty(&storage->idle))
        wake(storage, CONTAINER_OF(storage->idle.previous, struct hand, idle_node));
}

static kvf_status add_hand(struct storage *storage)
{
    struct hand *hand = &storage->hands[storage->hand_count];
    hand->storage = storage;
    list_init(&hand->idle_node);
    kvf_status status =
        storage->config.threaded ? thread_start("kvferry-io", serve, hand, &hand->thread) : KVF_OK;
    storage->hand_count += !status;
    storage->waking += !status;
    return status;
}

static void keep_a_spare_hand(struct storage *storage)
{
    if (storage->busy < storage->hand_count || storage->hand_count == storage->traits.threads ||
        atomic_load(&storage->closed) || add_hand(storage) == KVF_OK)
        return;
    kvf_log(KVF_LOG_WARN, "backend %s goes on with %u threads: %s", storage->config.backend_name,
            storage->hand_count, kvf_last_error());
    storage->traits.threads = storage->hand_count;
}

static struct errand *next_errand(struct storage *storage)
{
    LIST_FOR_EACH (node, &storage->claimable) {
        struct errand *errand = CONTAINER_OF(node, struct errand, waiting_node);
        /* NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): every node but the head is one. */
        if (errand->batches_out < errand->width || errand->unsealed)
            return errand;
    }
    return NULL;
}

/* Puts an errand that is past its gate where it belongs now, which may be its end. */
static void settle(struct storage *storage, struct errand *errand)
{
    if (errand->next.index < errand->order_count || errand->unsealed) {
        if (!list_is_linked(&errand->waiting_node))
            list_append(&storage->claimable, &errand->waiting_node);
        return;
    }
    list_remove(&errand->waiting_node);
    if (errand->batches_out)
        return;
    list_remove(&errand->node);
    list_remove(&errand->timed_node);
    errand_conclude(errand);
    errand->finish(errand);
}

static void halt(struct storage *storage, struct errand *errand, kvf_status status)
{
    errand_halt(errand, status);
    gate_remove(errand->gate);
    list_remove(&errand->waiting_node);
    settle(storage, errand);
}

void errand_end_early(struct errand *errand, kvf_status status)
{
    struct storage *storage = errand->storage;
    halt(storage, errand, status);
    call_for_help(storage);
}

static void test_gates(struct storage *storage)
{
    LIST_FOR_EACH (node, &storage->gated) {
        struct errand *errand = CONTAINER_OF(node, struct errand, waiting_node);
        kvf_status status = gate_test(errand->gate);
        if (status == KVF_IN_PROGRESS)
            continue;
        if (status)
            errand_halt(errand, status);
        gate_remove(errand->gate);
        list_remove(node);
        settle(storage, errand);
    }
}

/* Called with the lock, by the last thread to leave an object of several parts. */
static void seal(struct hand *hand, struct errand *errand, struct object *object)
{
    bool keep = !object->status && !atomic_load(&errand->stop);
    pthread_mutex_unlock(&hand->storage->lock);
    kvf_status status = hand_seal(hand, keep);
    pthread_mutex_lock(&hand->storage->lock);
    if (status == KVF_ERR_CANCELED)
        deadlines_enforce(hand->storage);
    if (status || !keep)
        errand_fail_object(errand, object,
                           status && status != KVF_ERR_CANCELED ? status : errand->stop_cause);
}

/* Called with the lock. The hand still counts as busy, so there is a spare one. */
static void tidy(struct hand *hand)
{
    struct storage *storage = hand->storage;
    if (next_errand(storage))
        call_for_help(storage);
    pthread_mutex_unlock(&storage->lock);
    storage->config.ops->tidy(hand->channel);
    pthread_mutex_lock(&storage->lock);
}

static struct claim take_claim(struct errand *errand)
{
    if (!errand->unsealed)
        return errand_claim(errand);
    struct claim claim = {.errand = errand, .object = errand->unsealed};
    claim.object->batches_out++;
    errand->unsealed = NULL;
    return claim;
}

/* Called with the lock, which it gives up while the backend works. */
static void work_on(struct hand *hand, struct errand *errand)
{
    struct storage *storage = hand->storage;
    hand->claim = take_claim(errand);
    hand->claim.is_alone = !storage->busy;
    struct object *object = hand->claim.object;
    bool is_doomed = object && object->status;
    errand->batches_out++;
    storage->busy++;
    list_remove(&errand->waiting_node);
    settle(storage, errand);
    if (next_errand(storage) || (!storage->has_gatekeeper && !list_is_empty(&storage->gated)))
        call_for_help(storage);
    keep_a_spare_hand(storage);
    pthread_mutex_unlock(&storage->lock);

    kvf_status status = hand_prepare(hand);
    if (!status && !is_doomed)
        status = hand_run(hand);

    pthread_mutex_lock(&storage->lock);
    if (status)
        errand_book_refusal(errand, &hand->claim, status);
    deadlines_enforce(storage); /* the batch may have been the first to notice */
    if (!status && !is_doomed)
        errand_book(errand, hand);
    if (object && !--object->batches_out && object->all_claimed && object->work.parts > 1)
        seal(hand, errand, object);
    hand_let_go(hand);
    errand->batches_out--;
    settle(storage, errand);
    if (hand->batch.wants_tidying)
        tidy(hand);
    storage->busy--;
}

/* On the caller's core it would only keep the caller from its result. */
static bool is_worth_spinning(const struct storage *storage)
{
    return !storage->has_spinner && !storage->busy && sched_getcpu() != storage->poster_cpu;
}

/* Returns whether something arrived. */
static bool spin(struct storage *storage)
{
    unsigned seen = atomic_load(&storage->arrivals);
    storage->has_spinner = true;
    pthread_mutex_unlock(&storage->lock);
    for (uint64_t end = clock_ns() + SPIN_NS;
         atomic_load(&storage->arrivals) == seen && clock_ns() < end;)
        sched_yield();
    pthread_mutex_lock(&storage->lock);
    storage->has_spinner = false;
    return atomic_load(&storage->arrivals) != seen;
}

static void sleep_until_called(struct hand *hand)
{
    struct storage *storage = hand->storage;
    bool keeps_gates = !storage->has_gatekeeper && !list_is_empty(&storage->gated);
    storage->has_gatekeeper |= keeps_gates;
    list_append(&storage->idle, &hand->idle_node);
    atomic_store(&hand->asleep, 1);
    pthread_mutex_unlock(&storage->lock);
    futex_wait(&hand->asleep, 1, keeps_gates ? clock_ns() + GATE_POLL_NS : NEVER);
    pthread_mutex_lock(&storage->lock);
    storage->waking -= !list_is_linked(&hand->idle_node);
    list_remove(&hand->idle_node);
    storage->has_gatekeeper &= !keeps_gates;
}

static void *serve(void *argument)
{
    struct hand *hand = argument;
    struct storage *storage = hand->storage;
    pthread_mutex_lock(&storage->lock);
    storage->waking--;
    for (bool may_spin = false;;) {
        test_gates(storage);
        struct errand *errand = next_errand(storage);
        if (errand) {
            work_on(hand, errand);
            may_spin = true;
        } else if (atomic_load(&storage->closed)) {
            break;
        } else if (may_spin && is_worth_spinning(storage)) {
            may_spin = spin(storage);
        } else {
            sleep_until_called(hand);
            may_spin = false;
        }
    }
    pthread_mutex_unlock(&storage->lock);
    return NULL;
}

bool storage_help(struct storage *storage)
{
    if (storage->config.threaded || pthread_mutex_trylock(&storage->help_lock))
        return false;
    pthread_mutex_lock(&storage->lock);
    deadlines_enforce(storage);
    test_gates(storage);
    struct errand *errand = next_errand(storage);
    if (errand)
        work_on(storage->hands, errand);
    if (list_is_empty(&storage->errands))
        event_clear(storage->event_fd);
    pthread_mutex_unlock(&storage->lock);
    pthread_mutex_unlock(&storage->help_lock);
    return errand;
}

int storage_fd(const struct storage *storage)
{
    return storage->event_fd;
}

static kvf_status closed_error(void)
{
    return KVF_FAIL(KVF_ERR_CLOSED, "the agent has been closed");
}

void errand_start(struct errand *errand)
{
    struct storage *storage = errand->storage;
    errand_reset(errand);
    pthread_mutex_lock(&storage->lock);
    list_append(&storage->errands, &errand->node);
    deadline_start(errand);
    storage->poster_cpu = sched_getcpu();
    if (atomic_load(&storage->closed))
        halt(storage, errand, closed_error());
    else if (errand->gate->event)
        list_append(&storage->gated, &errand->waiting_node);
    else
        settle(storage, errand);
    call_for_help(storage);
    pthread_mutex_unlock(&storage->lock);
}

void errand_cancel(struct errand *errand)
{
    struct storage *storage = errand->storage;
    pthread_mutex_lock(&storage->lock);
    if (list_is_linked(&errand->node))
        errand_end_early(errand, KVF_FAIL(KVF_ERR_CANCELED, "the request was cancelled"));
    pthread_mutex_unlock(&storage->lock);
}

kvf_status storage_query(struct storage *storage, const char *const *names, size_t count,
                         struct kvf_stored *answers)
{
    const struct storage_config *config = &storage->config;
    const struct batch batch = {
        .stall_ns = config->stall_ns, .stop = &storage->closed, .due_ns = NEVER};
    pthread_rwlock_rdlock(&storage->open_lock);
    kvf_status status = atomic_load(&storage->closed)
                            ? KVF_ERR_CLOSED
                            : config->ops->query(config->backend, &batch, names, count, answers);
    pthread_rwlock_unlock(&storage->open_lock);
    return status && atomic_load(&storage->closed) ? closed_error() : status;
}

kvf_status storage_open(const struct storage_config *config, struct storage **storage_out)
{
    struct storage_traits traits = {0};
    config->ops->describe(config->backend, &traits);
    if (!config->threaded)
        traits.threads = 1;
    struct storage *storage = calloc(1, sizeof *storage + traits.threads * sizeof(struct hand));
    if (!storage)
        return FAIL_NO_MEMORY("a backend");
    storage->config = *config;
    storage->traits = traits;
    storage->event_fd = -1;
    storage->alarm_ns = NEVER;
    pthread_mutexattr_t spins_first;
    pthread_mutexattr_init(&spins_first);
    pthread_mutexattr_settype(&spins_first, PTHREAD_MUTEX_ADAPTIVE_NP);
    pthread_mutex_init(&storage->lock, &spins_first);
    pthread_mutexattr_destroy(&spins_first);
    pthread_mutex_init(&storage->help_lock, NULL);
    pthread_rwlock_init(&storage->open_lock, NULL);
    list_init(&storage->errands);
    list_init(&storage->claimable);
    list_init(&storage->gated);
    list_init(&storage->timed);
    list_init(&storage->idle);

    kvf_status status = config->threaded ? KVF_OK : event_open(&storage->event_fd);
    pthread_mutex_lock(&storage->lock);
    if (!status)
        status = add_hand(storage);
    pthread_mutex_unlock(&storage->lock);
    if (status)
        storage_free(storage);
    else
        *storage_out = storage;
    return status;
}

void storage_stop(struct storage *storage)
{
    if (!storage)
        return;
    pthread_mutex_lock(&storage->lock);
    atomic_store(&storage->closed, true);
    atomic_fetch_add(&storage->arrivals, 1);
    LIST_FOR_EACH (node, &storage->errands)
        halt(storage, CONTAINER_OF(node, struct errand, node), closed_error());
    LIST_FOR_EACH (node, &storage->idle)
        wake(storage, CONTAINER_OF(node, struct hand, idle_node));
    pthread_mutex_unlock(&storage->lock);

    deadlines_stop(storage);
    if (!storage->config.threaded) {
        pthread_mutex_lock(&storage->help_lock);
        serve(storage->hands);
        pthread_mutex_unlock(&storage->help_lock);
    }
    for (unsigned i = 0; i < storage->hand_count; i++) {
        if (storage->config.threaded)
            pthread_join(storage->hands[i].thread, NULL);
        hand_close(&storage->hands[i]);
    }
    /* Waits for queries. */
    pthread_rwlock_wrlock(&storage->open_lock);
    pthread_rwlock_unlock(&storage->open_lock);
}

void storage_free(struct storage *storage)
{
    if (!storage)
        return;
    close_fd(&storage->event_fd);
    pthread_rwlock_destroy(&storage->open_lock);
    pthread_mutex_destroy(&storage->help_lock);
    pthread_mutex_destroy(&storage->lock);
    free(storage);
}
