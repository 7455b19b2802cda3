import numpy as np
import pytest
import safetensors.numpy
from support import CODECS, random_state, tiny

from statecache.codec.packing import pack
from statecache.store.shard_files import map_states, write_shard


@pytest.mark.parametrize("codec", CODECS)
def test_a_shard_is_what_the_library_reads_and_its_views_are_aligned(tmp_path, codec):
    odd = tiny(layers=1, heads=3, head_dim=3, d_state=3)
    states = {key: pack(random_state(odd, seed), codec) for seed, key in enumerate("ab")}
    written = write_shard(tmp_path, states, {"codec": codec})
    path = tmp_path / written.name
    assert path.stat().st_size == written.bytes
    flat = {f"{key}/{part}": states[key][part] for key in states for part in states[key]}
    np.testing.assert_equal(safetensors.numpy.load_file(path), flat)
    [mapped] = map_states(path, written.states[1:])
    np.testing.assert_equal(mapped.arrays, states["b"])
    assert all(view.flags.aligned for view in mapped.arrays.values())
