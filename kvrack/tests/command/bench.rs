//! `kvrack bench`, at a size that shows only that it works.

use std::fs;

use serde_json::Value;

use crate::sandbox::{Run, Sandbox};

#[test]
fn each_figure_stands_beside_its_baseline_and_nothing_is_left_behind() {
    let sandbox = Sandbox::new();
    let cases = [
        ("memory", 3),
        ("lookup", 12),
        ("eviction", 4),
        ("paged", 6),
        ("disk", 4),
        ("chunk-size", 12),
    ];
    for (case, least_rows) in cases {
        let run =
            sandbox.run(&format!("bench {case} --rounds 1 --data 32MiB --entries 1024 --json"));
        let rows = run.ok().json();
        assert!(rows.as_array().unwrap().len() >= least_rows);
        for row in rows.as_array().unwrap() {
            let [value, baseline, ratio] =
                ["value", "baseline_value", "ratio"].map(|key| row[key].as_f64().unwrap());
            let expected = if row["unit"] == "GiB/s" { value / baseline } else { baseline / value };
            assert!(row["case"] == case && (ratio / expected - 1.0).abs() < 1e-6, "{row}");
            // Unlike a time, this does not depend on the build or on the machine's load.
            assert!(row["baseline"] != "a segment + 64 MiB" || ratio >= 1.0, "{row}");
        }
    }
    assert_eq!(sandbox.list(""), [sandbox.path("kv.yaml")]);
}

#[test]
fn the_attention_case_measures_only_the_work_that_is_named() {
    let sandbox = Sandbox::new();
    for (only, baselines) in [
        ("decode 8192, Llama-3-8B, bf16, 1 of", &["pages in order", "reading the memory"][..]),
        ("prefill 2048, SmolLM2, f32, 1 of", &["pages in order"]),
    ] {
        let only = &format!("{only} the CPUs, {}", kvrack_attention::instruction_set());
        let mut command = sandbox.command("bench attention --rounds 1 --data 32MiB --json --only");
        let rows = Run::of(command.arg(only)).ok().json();
        assert_eq!(rows.as_array().unwrap().len(), baselines.len());
        for (row, baseline) in rows.as_array().unwrap().iter().zip(baselines) {
            assert!(
                row["work"].as_str().unwrap().starts_with(only) && row["baseline"] == *baseline
            );
        }
    }
    sandbox.run("bench attention --only f8").ends(2, &["no work has", "try --only"]);
    sandbox.run("bench disk --only f16").ends(2, &["only for `bench attention`"]);
}

#[test]
fn the_codec_case_has_each_baseline_and_takes_its_data_from_a_sample() {
    let sandbox = Sandbox::new();
    let bench = "bench codec --rounds 1 --data 32MiB --json";
    let ratios = |rows: &Value, baseline: &str| -> Vec<f64> {
        let rows = rows.as_array().unwrap().iter().filter(|row| row["baseline"] == baseline);
        rows.map(|row| row["ratio"].as_f64().unwrap()).collect()
    };
    let rows = sandbox.run(bench).ok().json();
    let baselines = ["a copy, then ring", "ring in place", "zstd", "zstd, high bytes only"];
    assert_eq!(baselines.map(|baseline| ratios(&rows, baseline).len()), [2, 4, 4, 4]);
    // The generated values compress as real KV does.
    assert!(matches!(ratios(&rows, "no compression")[..], [1.4..1.5, 1.4..1.5]), "{rows}");

    fs::write(sandbox.path("zeros"), vec![0; 1 << 20]).unwrap();
    let rows = sandbox.run(&format!("{bench} --sample zeros")).ok().json();
    assert!(matches!(ratios(&rows, "no compression")[..], [(100.0..), (100.0..)]), "{rows}");
    sandbox.run("bench codec --data 32MiB --sample kv.yaml").ends(2, &["at least 1 MiB"]);
    sandbox.run("bench codec --data 32MiB --sample missing").ends(2, &["--sample"]);
    sandbox.run("bench disk --data 32MiB --sample zeros").ends(2, &["only for `bench codec`"]);
}

#[test]
fn the_gpu_case_checks_its_bytes_on_the_stand_in_and_names_a_threshold() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.command("bench gpu --rounds 1 --data 32MiB --json");
    command.env("LD_LIBRARY_PATH", kvrack_tests::cuda::folder(&[]));
    let rows = Run::of(&mut command).ends(0, &["set kernel_threshold to"]).json();
    let against =
        |name| rows.as_array().unwrap().iter().filter(|row| row["baseline"] == name).count();
    assert_eq!(["one pinned copy", "a pinned pool", "copy engine"].map(against), [3, 2, 16]);
}

#[test]
fn with_no_gpu_its_case_is_refused_by_name_and_otherwise_passed_over() {
    let sandbox = Sandbox::new();
    let run = |args| Run::of(sandbox.command(args).env("CUDA_VISIBLE_DEVICES", ""));
    run("bench gpu").ends(2, &["needs a GPU"]);
    run("bench --data 1PiB").ends(2, &["passing over a case: `bench gpu`", "lower --data"]);
}

#[test]
fn a_mistake_in_the_arguments_names_the_fix() {
    let sandbox = Sandbox::new();
    sandbox.run("bench disk --dir missing").ends(2, &["--dir", "writable folder"]);
    sandbox.run("bench disk --data 1MiB").ends(2, &["at least 32MiB"]);
    sandbox.run("bench paged --data 1PiB").ends(2, &["of RAM", "lower --data"]);
    sandbox.run("bench dsk").ends(2, &["disk"]);
}

#[cfg(not(feature = "nixl"))]
#[test]
fn a_case_that_is_not_built_in_is_refused_by_name_and_otherwise_passed_over() {
    let sandbox = Sandbox::new();
    sandbox.run("bench nixl").ends(2, &["--features nixl"]);
    // The next refusal spares this test the other cases.
    sandbox.run("bench --data 1PiB").ends(2, &["passing over", "--features nixl", "lower --data"]);
}
