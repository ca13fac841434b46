"""`xla_ops` on four CPU devices, in a process that has no torch."""


def test_sharded_rows_need_no_collective_and_no_torch(run_python):
    done = run_python(
        """
        import re, sys
        import jax, numpy as np, stablehlo, xla_ops
        from jax.sharding import Mesh, NamedSharding, PartitionSpec

        def along(x, axis):
            names = "amax argmin logsumexp nansum var cummax cumprod sort median".split()
            elementwise = xla_ops.nan_to_num(x), xla_ops.logaddexp(x, -x), xla_ops.elu(x)
            return elementwise, [getattr(xla_ops, name)(x, axis) for name in names]

        x = np.random.default_rng(0).choice([np.nan, -np.inf, 0, 1.5, -2, 7], (8, 6))
        rows = NamedSharding(Mesh(jax.devices(), "rows"), PartitionSpec("rows"))
        sharded, run = jax.device_put(x, rows), jax.jit(along, static_argnums=1)
        for axis in 1, 0:
            text = run.lower(sharded, axis).compile().as_text()
            print(bool(re.search("all-gather|all-reduce|all-to-all", text)))
            for got, want in zip(*map(jax.tree.leaves, (run(sharded, axis), run(x, axis)))):
                np.testing.assert_allclose(got, want, rtol=1e-6)
        print(jax.device_count(), "torch" in sys.modules)
        """,
        JAX_NUM_CPU_DEVICES="4",
    )
    assert done.stdout.splitlines() == ["False", "True", "4 False"]
