from installations import report_of


def test_every_name_constant_and_parameter_of_nixl_is_there():
    theirs, ours = (report_of("describe.py", package) for package in ("nixl", "kvferry.nixl"))
    assert theirs["nixl._bindings.nixlAgent.postXferReq"] == [["reqh"], ["notif_msg", None]]
    assert sorted(theirs.keys() - ours.keys()) == []
    differing = {
        name: (fact, ours[name])
        for name, fact in theirs.items()
        # That one says how NIXL was built, and kvferry has no memory views.
        if fact not in (None, ours[name]) and not name.endswith("HAVE_UCX_GPU_DEVICE_API")
    }
    assert differing == {}
