#include "support/pci_hosts.h"
#include "support/testing.h"
#include "sys/pci.h"

#include <sys/mman.h>

static struct pci_location nics[MAX_HOST_NICS];

static const struct pci_host *locate_nics(const struct pci_host *host)
{
    for (unsigned i = 0; i < host->nic_count; i++)
        nics[i] = pci_locate_nic(host->nics[i]);
    return host;
}

static uint64_t nearest(const struct pci_host *host, struct pci_location from)
{
    return pci_nearest(&from, nics, host->nic_count);
}

static int remove_host(void **state)
{
    (void)state;
    pci_host_remove();
    return 0;
}

static void a_dgx_has_one_nic_for_each_gpu_and_four_for_none(void **state)
{
    (void)state;
    static const unsigned own[HOST_GPUS] = {0, 3, 4, 5, 6, 9, 10, 11};
    const struct pci_host *host = locate_nics(pci_host_dgx_h100());
    uint64_t all_own = 0;
    for (unsigned gpu = 0; gpu < HOST_GPUS; gpu++) {
        assert_int_equal(nearest(host, pci_locate(host->gpus[gpu])), 1U << own[gpu]);
        all_own |= 1U << own[gpu];
    }
    assert_int_equal(pci_beside_gpus(nics, host->nic_count), all_own);
    assert_int_equal(nearest(host, pci_locate_node(1)), 0xFC0);
    const struct pci_location gpu = pci_locate(host->gpus[0]);
    assert_int_equal(pci_distance(&gpu, &nics[0]), PCI_SWITCHES);
    assert_int_equal(pci_distance(&gpu, &nics[3]), PCI_NODE);
    assert_int_equal(pci_distance(&gpu, &nics[6]), PCI_SYSTEM);
    assert_false(host_has_efa());
}

static void a_p5_has_four_nics_on_each_gpus_switch(void **state)
{
    (void)state;
    const struct pci_host *host = locate_nics(pci_host_p5());
    assert_string_equal(host->gpus[7], "0000:ca:00.0");
    for (unsigned gpu = 0; gpu < HOST_GPUS; gpu++) {
        const struct kvf_memory memory = {.type = KVF_MEM_VRAM, .pci_bus_id = host->gpus[gpu]};
        const struct pci_location location = pci_locate_memory(&memory);
        assert_int_equal(nearest(host, location), UINT64_C(0xF) << 4 * gpu);
        assert_int_equal(pci_distance(&location, &nics[(size_t)4 * gpu]), PCI_ONE_SWITCH);
    }
    assert_int_equal(nearest(host, pci_locate_node(0)), 0xFFFF);
    assert_true(host_has_efa());
}

static void without_switches_the_host_bridge_decides(void **state)
{
    (void)state;
    const struct pci_host *host = locate_nics(pci_host_p4d());
    for (unsigned gpu = 0; gpu < HOST_GPUS; gpu++) {
        const struct pci_location location = pci_locate(host->gpus[gpu]);
        assert_int_equal(nearest(host, location), 1U << gpu / 2);
        assert_int_equal(pci_distance(&location, &nics[gpu / 2]), PCI_HOST_BRIDGE);
    }
}

static void all_nics_are_nearest_to_what_has_no_known_place(void **state)
{
    (void)state;
    const struct pci_host *host = locate_nics(pci_host_p5());
    void *pages = mmap(NULL, MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    const struct kvf_memory untouched = {.type = KVF_MEM_DRAM, .desc = block_at(pages, MIB)};
    const struct pci_location unknown[] = {
        pci_locate("0000:01:00.0"),
        pci_locate(""),
        pci_locate_nic("rxe0"),
        pci_locate_node(2),
        pci_locate_memory(&untouched),
        pci_locate_memory(&(struct kvf_memory){.type = KVF_MEM_VRAM})};
    for (size_t i = 0; i < COUNT_OF(unknown); i++)
        assert_int_equal(nearest(host, unknown[i]), UINT32_MAX);
    munmap(pages, MIB);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_dgx_has_one_nic_for_each_gpu_and_four_for_none),
        cmocka_unit_test(a_p5_has_four_nics_on_each_gpus_switch),
        cmocka_unit_test(without_switches_the_host_bridge_decides),
        cmocka_unit_test(all_nics_are_nearest_to_what_has_no_known_place),
    };
    return cmocka_run_group_tests(tests, NULL, remove_host);
}
