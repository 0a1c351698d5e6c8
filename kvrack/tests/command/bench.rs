//! `kvrack bench`, at a size that shows only that it works.

use crate::sandbox::Sandbox;

#[test]
fn each_figure_stands_beside_its_baseline_and_nothing_is_left_behind() {
    let sandbox = Sandbox::new();
    for (case, least_rows) in [("lookup", 7), ("paged", 4), ("disk", 4)] {
        let run =
            sandbox.run(&format!("bench {case} --rounds 1 --data 32MiB --entries 1024 --json"));
        let rows = run.ok().json();
        assert!(rows.as_array().unwrap().len() >= least_rows);
        for row in rows.as_array().unwrap() {
            let [value, baseline, ratio] =
                ["value", "baseline_value", "ratio"].map(|key| row[key].as_f64().unwrap());
            let expected = if row["unit"] == "GiB/s" { value / baseline } else { baseline / value };
            assert!(row["case"] == case && (ratio / expected - 1.0).abs() < 1e-6, "{row}");
        }
    }
    assert_eq!(sandbox.list(""), [sandbox.path("kv.yaml")]);
}

#[test]
fn a_mistake_in_the_arguments_names_the_fix() {
    let sandbox = Sandbox::new();
    sandbox.run("bench disk --dir missing").ends(2, &["--dir", "writable folder"]);
    sandbox.run("bench disk --data 1MiB").ends(2, &["at least 32MiB"]);
    sandbox.run("bench paged --data 1PiB").ends(2, &["of RAM", "lower --data"]);
    sandbox.run("bench dsk").ends(2, &["disk"]);
}
