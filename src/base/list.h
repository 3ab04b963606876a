/* A circular, intrusive list. A node that is in no list points at itself. */
#ifndef KVF_BASE_LIST_H
#define KVF_BASE_LIST_H

#include "base/util.h"

#include <stdbool.h>

struct list {
    struct list *next, *previous;
};

/* The body may remove the current node, and no other. */
/* NOLINTBEGIN(bugprone-macro-parentheses): `node` is being declared. */
#define LIST_FOR_EACH(node, head)                                                                  \
    for (struct list *node = (head)->next, *node##_after = (node)->next; (node) != (head);         \
         (node) = node##_after, node##_after = (node)->next)
/* NOLINTEND(bugprone-macro-parentheses) */

static inline void list_init(struct list *list)
{
    list->next = list;
    list->previous = list;
}

static inline bool list_is_empty(const struct list *list)
{
    return list->next == list;
}

static inline bool list_is_linked(const struct list *node)
{
    return node->next != node;
}

static inline void list_append(struct list *head, struct list *node)
{
    node->next = head;
    node->previous = head->previous;
    head->previous->next = node;
    head->previous = node;
}

static inline void list_remove(struct list *node)
{
    node->previous->next = node->next;
    node->next->previous = node->previous;
    list_init(node);
}

/* Removes and returns the first node, or NULL if the list is empty. */
static inline struct list *list_pop(struct list *head)
{
    struct list *first = head->next;
    if (first == head)
        return NULL;
    head->next = first->next;
    first->next->previous = head;
    list_init(first);
    return first;
}

#endif
