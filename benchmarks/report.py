def tables(runs):
    out = []
    for r in runs[0]["races"]:
        e = r["entrants"]
        j = e["jaxops"]
        out.append(
            f"{r['case']:32}{r['dtype'][:2]} {j['vjp'] * 1e3:7.2f}ms t{j['temporary_bytes'] / 2**20:4.0f} r{j['residual_bytes'] / 2**20:4.0f} fwd {e['stock']['forward'] / j['forward']:.2f} | "
            + "  ".join(
                f"{k[:9]} {v['vjp'] / j['vjp']:.2f}{'' if v.get('right', 1) else '!'}"
                for k, v in e.items()
                if k != "jaxops" and "vjp" in v
            )
        )
    for k, v in runs[0]["overheads"].items():
        c = v["compile"]
        e = v.get("eager")
        out.append(
            f"{k:32} compile {c['jaxops']:.3f} x{c['jaxops'] / c['stock']:.2f}"
            + (
                f" eager {e['jaxops'] * 1e6:.0f}us x{e['jaxops'] / e['jax.nn.sigmoid']:.1f}"
                if e
                else ""
            )
        )
    out += [str(s) for s in runs[0]["scaling"]]
    return "\n".join(out)
