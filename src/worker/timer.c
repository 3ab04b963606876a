#include "worker/timer.h"

#include <stddef.h>

static void put(struct timer **place, struct timer *timer)
{
    *place = timer;
    if (timer)
        timer->place = place;
}

/* Returns the root of both heaps. The caller sets its sibling and its place. */
static struct timer *meld(struct timer *a, struct timer *b)
{
    if (!a || !b)
        return a ? a : b;
    struct timer *root = b->due_ns < a->due_ns ? b : a;
    struct timer *other = root == a ? b : a;
    put(&other->sibling, root->child);
    put(&root->child, other);
    return root;
}

/* Melding in pairs first is what keeps the heap shallow. */
static struct timer *meld_siblings(struct timer *first)
{
    struct timer *pairs = NULL;
    while (first) {
        struct timer *next = first->sibling ? first->sibling->sibling : NULL;
        struct timer *pair = meld(first, first->sibling);
        pair->sibling = pairs;
        pairs = pair;
        first = next;
    }
    struct timer *root = NULL;
    for (struct timer *next; pairs; pairs = next) {
        next = pairs->sibling;
        root = meld(root, pairs);
    }
    return root;
}

void timer_cancel(struct timer *timer)
{
    if (!timer->place)
        return;
    struct timer *children = meld_siblings(timer->child);
    if (children)
        put(&children->sibling, timer->sibling);
    put(timer->place, children ? children : timer->sibling);
    timer->place = NULL;
}

void timer_set(struct timer_queue *queue, struct timer *timer, uint64_t due_ns)
{
    timer_cancel(timer);
    timer->due_ns = due_ns;
    timer->child = timer->sibling = NULL;
    put(&queue->first, meld(queue->first, timer));
}

void timer_queue_run(struct timer_queue *queue, uint64_t now_ns)
{
    while (queue->first && queue->first->due_ns <= now_ns) {
        struct timer *timer = queue->first;
        timer_cancel(timer);
        timer->expire(timer);
    }
}
