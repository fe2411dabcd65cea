from tests.support.fleet import alive


async def test_stop(rig):
    a, _ = await rig.start(rig.model("--child", replicas=2))
    pid = a.pid
    await rig.fleet.restart()
    assert not alive(pid)
    await rig.apply(rig.model("--x", replicas=3, urls=(rig.engine().url,)))
    await rig.all_ready(4)
    await rig.fleet.stop()
