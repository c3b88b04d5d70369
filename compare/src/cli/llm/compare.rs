use std::io::Write;
use std::path::{Path, PathBuf};

use crate::align::atb::TypeMapping;
use crate::align::{GOLDEN, Mappings, TARGET};
use crate::cli::compare::{conclude, status_of};
use crate::cli::{Status, write_json};
use crate::metrics::{Columns, Difference};
use crate::pipeline::Comparison;
use crate::read::Dump;
use crate::report::atb::{Level, Report, msit_metrics};
use crate::report::terminal::{plain, write_layer_types};
use crate::report::{Format, Sheets};
use crate::share::Selection;
use crate::verdict::Answer;
use crate::{Error, Result};

pub const SPELLINGS: &[(&str, &str)] = &[
    ("-mp", "--my-path"),
    ("-cl", "--cmp-level"),
    ("-mf", "--op-mapping-file"),
    ("-alg", "--custom-algorithms"),
    ("-st", "--stats"),
];

/// Compare an ATB model with its float or PyTorch original, and rank its layers by the error that they introduce
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  tensortap llm compare -gp float/msit_dump_*/tensors/0_*/2 -mp w8a8/msit_dump_*/tensors/0_*/2 -o report"
)]
pub struct Flags {
    /// The model that is known to be right: a dump, a process's or a token's folder, or one tensor's file (also -gp)
    #[arg(long, alias = "golden_path", value_name = "PATH")]
    golden_path: PathBuf,
    /// The model under test (also -mp)
    #[arg(long, value_name = "PATH")]
    my_path: PathBuf,
    /// The folder for the report and report.html
    #[arg(short, long, value_name = "DIR", default_value = ".")]
    output: PathBuf,
    /// Which rows the report has. The verdict goes by all (also -cl)
    #[arg(long, value_enum, default_value = "api")]
    cmp_level: Level,
    /// op_mapping_file.json or its folder, which pairs ATB's types with PyTorch's (also -mf)
    #[arg(long, value_name = "PATH")]
    op_mapping_file: Option<PathBuf>,
    /// Report the errors of max, min, mean and norm (also -st)
    #[arg(long)]
    stats: bool,
    /// A dump of the model under test that is known to be good. Its distance from the golden one replaces the model of noise
    #[arg(long, value_name = "PATH")]
    noise: Option<PathBuf>,
    /// Above info, the layer types are not printed
    #[arg(short, long, default_value = "info", ignore_case = true)]
    #[arg(value_parser = ["debug", "info", "warning", "error", "fatal", "critical"])]
    log_level: String,
    /// Print the answer as one JSON object
    #[arg(long)]
    json: bool,

    #[arg(long, num_args = 0.., hide = true)]
    custom_algorithms: Option<Vec<String>>,
    #[arg(short, long, hide = true)]
    weight: bool,
    #[arg(short, long, hide = true, allow_negative_numbers = true)]
    rank: Option<String>,
}

pub fn run(flags: Flags, out: &mut dyn Write) -> Result<Status> {
    refuse(&flags)?;
    let dumps = [&Dump::open(&flags.my_path)?, &Dump::open(&flags.golden_path)?];
    let noise = flags.noise.as_deref().map(Dump::open).transpose()?;
    match dumps.map(|dump| dump.path.is_file()) {
        [true, true] if flags.op_mapping_file.is_some() || flags.stats => {
            return Err(Error::Usage("-mf and -st are for folders. Leave them out to compare two files".into()));
        }
        [true, true] => return compare_files(dumps, noise.as_ref(), flags.json, out),
        [false, false] => {}
        _ => return Err(Error::Usage("-gp and -mp must be two folders, or two files".into())),
    }
    if let Some(empty) = dumps.iter().find(|dump| dump.units.is_empty()) {
        return Err(not_a_dump(&empty.path));
    }
    let mut mappings = Mappings::default();
    match (&flags.op_mapping_file, dumps.map(Dump::is_atb)) {
        (_, [false, false]) => {
            return Err(Error::Usage("-gp and -mp hold no ATB dump. For these, use tensortap compare".into()));
        }
        (Some(_), [true, true]) => {
            return Err(Error::Usage("-mf pairs ATB with PyTorch, and both dumps are ATB's. Leave it out".into()));
        }
        (Some(path), _) => mappings.types = TypeMapping::read(path)?,
        (None, _) => {}
    }
    let report = Report::Msit { level: flags.cmp_level, of_statistics: flags.stats };
    let mut sheets = Sheets::new(&flags.output, Some(Format::Atb(report)), false)?;
    sheets.add_page(dumps);
    let answer = compare(dumps, noise.as_ref(), &mappings, &sheets)?;
    if !flags.json && ["debug", "info"].contains(&&*flags.log_level.to_lowercase()) {
        write_layer_types(out, &answer)?;
    }
    conclude(&answer, sheets.page, flags.json, out)
}

fn refuse(flags: &Flags) -> Result<()> {
    crate::cli::msprobe::refuse(&[
        (flags.custom_algorithms.is_some(), "-alg/--custom-algorithms", "compute other metrics after tensortap.load"),
        (
            flags.weight,
            "-w/--weight",
            "checkpoints are not dequantised. A wrong weight or scale shows in a dump of the model",
        ),
        (flags.rank.is_some(), "-r/--rank", "it is for TorchAir. For one device of an ATB model, give its folder"),
    ])
}

fn not_a_dump(path: &Path) -> Error {
    Error::malformed(path, "it holds no ATB dump. Give msit_dump_<time>, or tensors/<device>_<pid>/<token> in it")
}

fn compare(dumps: [&Dump; 2], noise: Option<&Dump>, mappings: &Mappings, sheets: &Sheets) -> Result<Answer> {
    let selection = &Selection::default();
    Ok(Comparison { dumps, noise, mappings, selection, replays_earlier_steps: false, sheets }.run()?.answer())
}

/// As msit does, this prints the metrics and writes no report.
fn compare_files(dumps: [&Dump; 2], noise: Option<&Dump>, as_json: bool, out: &mut dyn Write) -> Result<Status> {
    let traces = [dumps[TARGET].units[0].read()?, dumps[GOLDEN].units[0].read()?];
    let ([own], [golden]) = (&traces[TARGET].values[..], &traces[GOLDEN].values[..]) else {
        return Err(Error::Usage("each file must hold one tensor. For several, use tensortap compare".into()));
    };
    let difference = match own.tensor().zip(golden.tensor()) {
        Some((own, golden)) => Difference::of_tensors([&own.numbers, &golden.numbers], Columns::WithMsit)?,
        None => Difference::of_scalars(&own.datum, &golden.datum),
    };
    let (metrics, failure) = msit_metrics([own, golden], &difference);
    let answer = compare(dumps, noise, &Mappings::default(), &Sheets::new(Path::new(""), None, false)?)?;
    if as_json {
        let mut object = serde_json::json!(answer);
        metrics.into_iter().for_each(|(name, number)| object[name] = number.into());
        object["cmp_fail_reason"] = failure.into();
        write_json(out, &object)?;
        return Ok(status_of(&answer));
    }
    for (name, number) in metrics.into_iter().filter_map(|(name, number)| Some((name, number?))) {
        writeln!(out, "{name}: {number}")?;
    }
    writeln!(out, "{}", plain(&if failure.is_empty() { failure } else { format!("cmp_fail_reason: {failure}") }))?;
    conclude(&answer, None, false, out)
}
