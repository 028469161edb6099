"""Prints the table in docs/tpu.md: our capacity and estimate beside upstream's measurements. Needs libtpu."""

from jetstream_pt.planning import compiler


def main() -> None:
    compiler.leave_hardware_alone()
    from jetstream_pt.planning.plan import estimate
    from jetstream_pt.planning.upstream import ROWS

    print("| Model | Precision | Length | Upstream batch | Our capacity | Upstream tokens/s, measured ", end="")
    print("| Our tokens/s, estimated |\n|---|---|---:|---:|---:|---:|---:|")
    for row in ROWS:
        fitted = row.fit()
        name = f"{row.model_name.title()} {row.size.upper()}" + f", {row.replicas} replicas" * (row.replicas > 1)
        rate = round(estimate(fitted, row.length // 2).output_tokens_per_second, -2)
        figures = row.length, row.batch, fitted.sequences * fitted.replicas, row.tokens_per_second, rate
        print(f"| {name} | {'int8' if row.int8 else 'bf16'} |", *(f"{figure:,.0f} |" for figure in figures))


if __name__ == "__main__":
    main()
