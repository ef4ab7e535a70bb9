//! The rows here are made up. Their figures are the estimate's own, or multiples of them.

use super::*;

const HEADER: &str = "name,op,target,tiles,passes,dtype,partials,available_memory_proportion,\
    code_compiled,groups,m,k,n,batch,field,kernel,stride,pad_lower,pad_upper,in_channels,\
    out_channels,other,cycles,total_memory_bytes,max_tile_bytes_with_gaps";
const ROWS: [&str; 4] = [
    "a_1,conv,ipu2,1472,fwd+bwd+wu,half,float,0.6,yes,1,,,,2,9x9,3x3,2x2,1x1,0x0,16,24,,100,2000,300",
    "a_2,matmul,ipu1,1216,fwd,half,float,0.6,yes,1,50,60,70,,,,,,,,,accumulates_into_c=true,100,2000,300",
    "b_1,fully_connected,ipu2,64,fwd+bwd+wu,float,float,0.6,no,2,30,40,50,,,,,,,,,,100,2000,",
    "b_2,lstm,ipu2,1472,fwd,half,float,0.6,no,,,,,4,,,,,,8,8,sequence_size=3,100,2000,300",
];

fn table() -> String {
    format!("{HEADER}\n{}\n", ROWS.join("\n"))
}

fn scores(bytes: &[u8]) -> Result<Vec<(f64, f64)>> {
    let score = |x: &Workload| ratios(x, &Constants::FITTED).map(|x| (x.cycles, x.memory));
    parse(bytes)?.0.iter().map(score).collect()
}

#[test]
fn a_table_gives_the_same_scores_however_it_is_saved() {
    let (table, expected) = (table(), scores(table().as_bytes()).unwrap());
    assert_eq!(expected.len(), 3);
    let reversed = |line: &str| line.rsplit(',').collect::<Vec<_>>().join(",") + "\n";
    let variants = [
        format!("\u{feff}{}", table.replace('\n', "\r\n")),
        table.replace(',', ";").replace("0.6", "0,6"),
        table.replace(',', "\t").to_uppercase(),
        format!("Results\n,,,\n{}\n\n", table.replace(',', " , ").replace("2000", "2000.0")),
        table.lines().map(reversed).collect(),
        table.replace("2000", "\"2,000\""),
        table.replace(',', ";").replace("0.6", "0,6").replace("2000", "2.000"),
        table.replace("2000", "2\u{a0}000"),
    ];
    for variant in variants {
        assert_eq!(scores(variant.as_bytes()).unwrap(), expected, "{variant}");
    }
    let wide: Vec<u8> =
        format!("\u{feff}{table}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(scores(&wide).unwrap(), expected);
}

#[test]
fn a_fault_is_named_with_its_line() {
    let faults = [
        (",2000,300", ",2.000,300", "line 2: total_memory_bytes should be a positive whole number"),
        (",2000,300", ",2,000,300", "line 2 has 26 cells"),
        (",100,", ",0,", "line 2: cycles should be"),
        ("ipu1", "gpu", "line 3: target should be"),
        ("3x3", "3", "line 2: field, kernel, stride"),
        ("3x3", "30x30", "line 2: a window of extent 30"),
        (",64,", ",9999,", "line 4: a Mk2 has from 1 to 1472 tiles"),
        (",m,", ",rows,", "there is no column \"m\""),
        (",m,", ",n,", "two columns"),
        ("cycles", "time", "no line has the columns"),
    ];
    for (good, bad, message) in faults {
        let error = scores(table().replacen(good, bad, 1).as_bytes()).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
    assert!(scores(HEADER.as_bytes()).unwrap_err().to_string().contains("no row is a conv"));
}

#[test]
fn each_pass_adds_cycles() {
    let cycles = |passes| scores(table().replace("fwd+bwd+wu", passes).as_bytes()).unwrap()[0].0;
    let [forward, both, all] = ["fwd", "fwd+bwd", "fwd+bwd+wu"].map(cycles);
    assert!(forward < both && both < all && cycles("bwd+wu") < all);
}

#[test]
fn the_median_is_of_absolute_errors() {
    assert_eq!(Errors::of([0.5, 1.25, 1.0, 3.0].into_iter()).quantile(0.5), 37.5);
}

#[test]
fn a_fit_reproduces_figures_that_other_constants_made() {
    let truth = Constants { product_cycles: 4000.0, ..Constants::PRIOR };
    let (mut workloads, _) = parse(table().as_bytes()).unwrap();
    for workload in &mut workloads {
        let estimate = estimate_with(&workload.program, &workload.settings, &truth).unwrap();
        workload.cycles = estimate.cycles.total() as usize;
        workload.memory = estimate.ipus[0].peak_bytes as usize;
    }
    let fitted = fit::fit(&workloads.iter().collect::<Vec<_>>()).unwrap();
    let worst = |constants| {
        Errors::of(workloads.iter().map(|x| ratios(x, constants).unwrap().cycles)).quantile(1.0)
    };
    let (before, after) = (worst(&Constants::PRIOR), worst(&fitted));
    assert!(before > 30.0 && after < 10.0, "{before} {after} {fitted:?}");
}
