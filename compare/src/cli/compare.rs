mod roots;

use std::io::Write;
use std::path::{Path, PathBuf};

use tensortap_capture::config::NumberSet;

use super::msprobe::InertFlags;
use super::next_step::tell_of_empty;
use super::{Status, tell, write_json};
use crate::align::Mappings;
use crate::align::layout::Backend;
use crate::pipeline::Comparison;
use crate::read::Dump;
use crate::report::atb::Report;
use crate::report::html::{self, compare::Page};
use crate::report::{Format, MAX_SHEET_ROWS, Sheets, terminal};
use crate::share::{Selection, Share};
use crate::verdict::{Answer, Verdict};
use crate::{Error, Result};

/// Name the place where two runs really part
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tensortap compare dump/npu dump/gpu -o report")]
pub struct Flags {
    /// The run under test, then the run that is known to be right. Each is a whole run, a step, a rank or a verl collector's root
    #[arg(value_names = ["TARGET", "GOLDEN"], num_args = 0..=2)]
    dumps: Vec<PathBuf>,
    /// The target, as msprobe spells it (also -tp)
    #[arg(long = "target_path", value_name = "DUMP")]
    target: Option<PathBuf>,
    /// The golden run, as msprobe spells it (also -gp)
    #[arg(long = "golden_path", value_name = "DUMP")]
    golden: Option<PathBuf>,
    /// The folder for report.html and the files with every row
    #[arg(short, long, alias = "output_path", value_name = "DIR", default_value = "output")]
    output: PathBuf,
    /// Print the answer as one JSON object
    #[arg(long)]
    json: bool,
    /// A run known to be good at the target's precision. Its distance from the golden run replaces the model of rounding
    #[arg(long, value_name = "RUN", conflicts_with = "merge")]
    noise: Option<PathBuf>,
    /// Write the rows as XLSX and not as CSV
    #[arg(long)]
    xlsx: bool,
    /// The rows of one worksheet, after which the next begins
    #[arg(long, value_name = "N", requires = "xlsx", default_value_t = MAX_SHEET_ROWS)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_SHEET_ROWS)))]
    sheet_rows: u32,
    /// Give only the answer, and write no rows and no page
    #[arg(long, conflicts_with = "xlsx")]
    no_rows: bool,
    /// Log each tensor on stderr (also -tensor_log)
    #[arg(long = "is_print_compare_log")]
    logs_tensors: bool,

    /// YAML that pairs rows by their full names (also -dm)
    #[arg(long = "data_mapping", value_name = "FILE", help_heading = "Mappings")]
    data_mapping: Option<PathBuf>,
    /// YAML that pairs modules by path.Class (also -cm)
    #[arg(long = "cell_mapping", value_name = "FILE", help_heading = "Mappings")]
    cell_mapping: Option<PathBuf>,
    /// YAML that renames the children of each class (also -lm)
    #[arg(long = "layer_mapping", value_name = "FILE", help_heading = "Mappings")]
    layer_mapping: Option<PathBuf>,
    /// YAML that says how stages, shards and fused modules join, in place of what would be inferred
    #[arg(long = "layout_mapping", value_name = "FILE", help_heading = "Mappings")]
    layout_mapping: Option<PathBuf>,
    /// Compare training with rollout: join all ranks and match tokens, even if the runs look like twins
    #[arg(long = "consistent_check", help_heading = "Mappings")]
    consistent_check: bool,
    /// Whose module names the target has [default: as recorded]
    #[arg(long, requires = "consistent_check", help_heading = "Mappings")]
    backend: Option<Backend>,

    /// The steps to compare, such as 0,5-7 [default: all]
    #[arg(long, value_name = "S", value_delimiter = ',', help_heading = "Shares")]
    step: Vec<String>,
    /// The ranks to compare, such as 0,5-7 [default: all]
    #[arg(long, value_name = "R", value_delimiter = ',', help_heading = "Shares")]
    rank: Vec<String>,
    /// Save what was found for --merge, in place of an answer
    #[arg(long, value_name = "FILE", help_heading = "Shares")]
    save_share: Option<PathBuf>,
    /// Give the answer of these shares. --rank and --step then say what they must hold
    #[arg(long, value_name = "SHARE", num_args = 1.., help_heading = "Shares")]
    #[arg(conflicts_with_all = ["dumps", "target", "golden", "output", "xlsx", "logs_tensors", "save_share"])]
    #[arg(conflicts_with_all = ["data_mapping", "cell_mapping", "layer_mapping", "layout_mapping", "consistent_check"])]
    merge: Vec<PathBuf>,

    #[command(flatten)]
    inert: InertFlags,
}

pub fn run(flags: Flags, out: &mut dyn Write) -> Result<Status> {
    flags.inert.answer()?;
    let selection = Selection { steps: numbers("--step", &flags.step)?, ranks: numbers("--rank", &flags.rank)? };
    if let Some(roots) = roots::open(&flags)? {
        return roots::run(&flags, &roots, &selection, out);
    }
    let (share, page) = if flags.merge.is_empty() {
        compare(&flags, &selection)?
    } else {
        (Share::merge(&flags.merge, &selection)?, None)
    };
    if let Some(path) = &flags.save_share {
        share.save(path)?;
        if flags.json {
            write_json(out, &serde_json::json!({ "share": path.to_string_lossy(), "reports": share.reports }))?;
        } else {
            writeln!(out, "Saved {} in {}. --merge gives the answer.", share.extent(), path.display())?;
        }
        return Ok(Status::NothingFound);
    }
    conclude(&share.answer(), page, flags.json, out)
}

pub(super) fn conclude(answer: &Answer, page: Option<Page>, as_json: bool, out: &mut dyn Write) -> Result<Status> {
    let page = page.map(|page| page.save(answer)).transpose()?;
    if as_json {
        write_json(out, &html::with_page(answer, page.as_deref()))?;
    } else {
        terminal::write_answer(out, answer)?;
        html::write_path(out, page.as_deref())?;
    }
    Ok(status_of(answer))
}

pub(super) fn status_of(answer: &Answer) -> Status {
    match answer.verdict {
        Verdict::Identical | Verdict::WithinNoise => Status::NothingFound,
        Verdict::Diverged => Status::Found,
        Verdict::Undetermined => Status::Undetermined,
    }
}

fn paths(flags: &Flags) -> Result<[&PathBuf; 2]> {
    let mut positional = flags.dumps.iter();
    let paths = [&flags.target, &flags.golden].map(|flag| flag.as_ref().or_else(|| positional.next()));
    let ([Some(target), Some(golden)], None) = (paths, positional.next()) else {
        return Err(Error::Usage("give two dumps: tensortap compare TARGET GOLDEN".into()));
    };
    Ok([target, golden])
}

fn mappings(flags: &Flags) -> Result<Mappings> {
    let mut mappings =
        Mappings::read(flags.data_mapping.as_deref(), flags.cell_mapping.as_deref(), flags.layer_mapping.as_deref())?;
    flags.layout_mapping.iter().try_for_each(|path| mappings.read_layouts(path))?;
    (mappings.layouts.is_forced, mappings.layouts.backend) = (flags.consistent_check, flags.backend);
    Ok(mappings)
}

fn usual_format(flags: &Flags) -> Format {
    if flags.xlsx { Format::Xlsx { rows_per_sheet: flags.sheet_rows } } else { Format::Csv }
}

fn not_atb(path: &Path) -> Error {
    Error::malformed(path, "it holds no ATB dump, which -m atb asks for. Leave that flag out")
}

fn compare(flags: &Flags, selection: &Selection) -> Result<(Share, Option<Page>)> {
    let ([target, golden], mappings) = (paths(flags)?, mappings(flags)?);
    let dumps = [&Dump::open(target)?, &Dump::open(golden)?];
    if target.canonicalize().ok() == golden.canonicalize().ok() {
        tell("both sides are the same dump");
    }
    let noise = flags.noise.as_deref().map(Dump::open).transpose()?;
    dumps.into_iter().chain(&noise).filter(|dump| dump.units.is_empty()).for_each(|dump| tell_of_empty(&dump.path));
    let format = match (flags.inert.mode == "atb", dumps.iter().find(|dump| !dump.is_atb())) {
        (true, None) => Format::Atb(Report::Msprobe),
        (true, Some(other)) => return Err(not_atb(&other.path)),
        (false, _) => usual_format(flags),
    };
    let mut sheets = Sheets::new(&flags.output, (!flags.no_rows).then_some(format), flags.logs_tensors)?;
    if flags.save_share.is_none() {
        sheets.add_page(dumps);
    }
    let replays_earlier_steps = flags.save_share.is_some();
    Comparison { dumps, noise: noise.as_ref(), mappings: &mappings, selection, replays_earlier_steps, sheets: &sheets }
        .run()
        .map(|share| (share, sheets.page))
}

fn numbers(flag: &str, items: &[String]) -> Result<NumberSet> {
    let items: Vec<serde_json::Value> = items.iter().map(|item| item.as_str().into()).collect();
    NumberSet::try_from(items).map_err(|problem| Error::Usage(format!("{flag}: {problem}")))
}
