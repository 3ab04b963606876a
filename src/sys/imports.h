/* Redirects a loaded library's calls of another library's function. */
#ifndef KVF_SYS_IMPORTS_H
#define KVF_SYS_IMPORTS_H

/* `symbol` is any that the library defines. Only that library's calls of `name` are affected. */
void redirect_import(const void *symbol, const char *name, void (*replacement)(void));

#endif
