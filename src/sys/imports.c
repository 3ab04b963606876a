#include "sys/imports.h"

#include <dlfcn.h>
#include <link.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* The loader has relocated the addresses in the dynamic section. */
static uintptr_t dynamic_entry(const struct link_map *library, Elf64_Sxword tag)
{
    for (const Elf64_Dyn *entry = library->l_ld; entry->d_tag != DT_NULL; entry++) {
        if (entry->d_tag == tag)
            return entry->d_un.d_val;
    }
    return 0;
}

static int holds_read_only(struct dl_phdr_info *library, size_t size, void *page)
{
    (void)size;
    uintptr_t page_mask = ~((uintptr_t)sysconf(_SC_PAGESIZE) - 1);
    for (size_t i = 0; i < library->dlpi_phnum; i++) {
        const Elf64_Phdr *segment = &library->dlpi_phdr[i];
        uintptr_t start = library->dlpi_addr + segment->p_vaddr;
        if (segment->p_type == PT_GNU_RELRO && (uintptr_t)page >= (start & page_mask) &&
            (uintptr_t)page < ((start + segment->p_memsz) & page_mask))
            return 1;
    }
    return 0;
}

static void overwrite(uintptr_t slot, void (*function)(void))
{
    size_t page_bytes = (size_t)sysconf(_SC_PAGESIZE);
    void *page = (void *)(slot & ~(page_bytes - 1));
    bool is_read_only = dl_iterate_phdr(holds_read_only, page);
    if (is_read_only && mprotect(page, page_bytes, PROT_READ | PROT_WRITE))
        return;
    *(void (**)(void))slot = function;
    if (is_read_only)
        mprotect(page, page_bytes, PROT_READ);
}

void redirect_import(const void *symbol, const char *name, void (*replacement)(void))
{
    Dl_info info;
    struct link_map *library;
    if (!dladdr1(symbol, &info, (void **)&library, RTLD_DL_LINKMAP))
        return;
    const Elf64_Sym *symbols = (const void *)dynamic_entry(library, DT_SYMTAB);
    const char *names = (const char *)dynamic_entry(library, DT_STRTAB);
    /* A call goes through the PLT, or with -fno-plt straight through the GOT. */
    const Elf64_Sxword tables[][2] = {{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}};
    for (size_t table = 0; symbols && names && table < 2; table++) {
        const Elf64_Rela *relocations = (const void *)dynamic_entry(library, tables[table][0]);
        size_t count = dynamic_entry(library, tables[table][1]) / sizeof *relocations;
        for (size_t i = 0; relocations && i < count; i++) {
            if (strcmp(names + symbols[ELF64_R_SYM(relocations[i].r_info)].st_name, name) == 0)
                overwrite(library->l_addr + relocations[i].r_offset, replacement);
        }
    }
}
