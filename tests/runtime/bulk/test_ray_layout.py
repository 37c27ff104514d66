from deploykit.runtime.bulk.ray_job import RayLayout, layout_for

HEAD, BIG, SMALL = {"CPU": 64}, {"CPU": 33, "GPU": 2}, {"CPU": 9, "GPU": 1}


def test_gpus_share_their_own_hosts_cores_and_get_large_blocks():
    assert layout_for([HEAD, BIG], 10**6, use_gpus=True) == RayLayout(2, threads=16, gpus_each=1, block_size=8192)


def test_an_actor_fits_on_every_host_with_a_gpu():
    assert layout_for([BIG, SMALL], 10**6, use_gpus=True).threads == 8


def test_a_small_job_still_reaches_every_gpu():
    assert layout_for([BIG, SMALL], 3000, use_gpus=True).block_size == 1000


def test_without_gpus_each_core_gets_small_blocks():
    assert layout_for([HEAD, BIG], 1000, use_gpus=False) == RayLayout(97, threads=1, gpus_each=0, block_size=32)
