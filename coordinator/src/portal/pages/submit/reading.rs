//! From the form to a job. A clone keeps all that its form has no field for, or leaves as it is.

use remuda_common::{
    api::submission::{Origin, Submission},
    base::{error::UserError, limits, text::joined, time::Timestamp},
    job::{slurm::Batch, spec::JobSpec},
};
use remuda_submit::{
    builder::{JobBuilder, SubmitContext},
    job_file, sbatch,
};

use super::fields::{Field, OF_JOB, OF_ROLE, Shape};
use crate::portal::form::{Form, WHOLE};

/// In place of a command, in a clone of a Slurm script.
pub const SCRIPT: &str = "script";
pub const WAIT_FOR_NODES: &str = "wait-for-nodes";

pub struct Reading {
    pub submission: Submission,
    pub notes: Vec<String>,
}

pub fn is_pasted(form: &Form) -> bool {
    form.text("as") == "text"
}

/// A role keeps its number when another is removed, which is its position in a job that is cloned.
pub fn roles(form: &Form) -> Vec<usize> {
    let numbers = form.text("roles").split(',').filter_map(|it| it.parse::<u16>().ok());
    let numbers: Vec<_> = numbers.map(usize::from).take(limits::ROLES).collect();
    if numbers.is_empty() { vec![0] } else { numbers }
}

pub fn key(role: Option<usize>, name: &str) -> String {
    role.map_or(name.to_owned(), |role| format!("{name}-{role}"))
}

/// Less what was true only of that run.
pub fn for_cloning(mut job: JobSpec, now: Timestamp) -> JobSpec {
    (job.after, job.retry_of, job.booking) = Default::default();
    job.deadline.take_if(|deadline| *deadline <= now);
    for role in &mut job.roles {
        role.memory.take_if(|_| role.auto_memory);
        role.gpu_memory.take_if(|_| role.auto_gpu_memory);
    }
    job
}

pub fn fill(form: &mut Form, job: &JobSpec) {
    for field in OF_JOB.iter() {
        form.set(field.name, (field.show)(job));
    }
    for (number, role) in job.roles.iter().enumerate() {
        form.set(&key(Some(number), "role"), &role.name);
        for field in OF_ROLE.iter() {
            form.set(&key(Some(number), field.name), (field.show)(role));
        }
    }
    if let Some(batch) = &job.slurm {
        form.set(SCRIPT, &batch.script);
    }
    form.set("roles", joined(0..job.roles.len(), ","));
}

/// Clears what has been changed, and gives the fields that are then to be set.
fn changes<T>(
    form: &Form,
    role: Option<usize>,
    fields: &'static [Field<T>],
    base: &mut T,
) -> Vec<&'static Field<T>> {
    let differs = |field: &&Field<T>, base: &T| {
        form.text(&key(role, field.name)) != (field.show)(base).trim()
    };
    for field in fields.iter().filter(|field| differs(field, base)).collect::<Vec<_>>() {
        (field.clear)(base);
    }
    fields.iter().filter(|field| differs(field, base)).collect()
}

fn apply<T>(
    form: &mut Form,
    builder: &mut JobBuilder,
    role: Option<usize>,
    fields: &[&Field<T>],
    is_script: bool,
) {
    for field in fields {
        form.read_with(&key(role, field.name), |text| {
            let mut set = |value| {
                if is_script {
                    builder.set_everywhere(field.setting, value)
                } else {
                    builder.set(field.setting, value)
                }
            };
            match field.shape {
                Shape::List => {
                    text.lines().map(str::trim).filter(|it| !it.is_empty()).try_for_each(set)
                }
                _ => set(text),
            }
        });
    }
}

/// What its directives said is in the other fields by now.
fn edit_script(form: &mut Form, batch: &mut Batch) {
    let directives =
        |script: &str| script.lines().filter(|it| it.starts_with("#SBATCH")).collect::<String>();
    let edited = form.raw(SCRIPT).to_owned();
    if directives(&edited) != directives(&batch.script) {
        let error = UserError::new("a clone does not read its `#SBATCH` lines again");
        form.refuse(SCRIPT, error.hint("use the fields below, or paste the script as a new job"));
    }
    batch.script = edited;
}

fn of_fields(form: &mut Form, mut base: JobSpec, here: SubmitContext) -> Option<JobSpec> {
    let before = std::mem::take(&mut base.roles);
    let is_script = base.slurm.is_some();
    if let Some(batch) = &mut base.slurm {
        edit_script(form, batch);
    }
    let of_job = changes(form, None, OF_JOB, &mut base);
    let mut builder = JobBuilder::based_on(here, base);
    let numbers = roles(form);
    for (position, &number) in numbers.iter().enumerate() {
        let mut role = before.get(number).cloned().unwrap_or_default();
        let own = Some(number);
        role.name = form.read(&key(own, "role")).unwrap_or(role.name);
        if numbers[..position]
            .iter()
            .any(|it| form.text(&key(Some(*it), "role")) == role.name.as_str())
        {
            form.refuse(&key(own, "role"), UserError::new("another role has this name"));
        }
        if ["replicas", "nodes"].iter().all(|name| form.stated(&key(own, name)).is_some()) {
            form.refuse(
                &key(own, "nodes"),
                UserError::new("give a number of tasks or of nodes, not both"),
            );
        }
        let of_role = changes(form, own, OF_ROLE, &mut role);
        let is_idle = !is_script
            && ["command", "image"].iter().all(|it| form.stated(&key(own, it)).is_none());
        if is_idle {
            form.refuse(
                &key(own, "command"),
                UserError::new("give a command, or an image that has its own"),
            );
        }
        match position {
            0 => builder.first_role(role),
            _ => builder.next_role(role),
        }
        apply(form, &mut builder, own, &of_role, is_script);
    }
    apply(form, &mut builder, None, &of_job, false);
    form.if_sound()?;
    form.check(WHOLE, builder.finish().map_err(Into::into))
}

/// Less the code fences, the indent and the no-break spaces that it has in a wiki or a chat.
fn unwrapped(text: &str) -> String {
    let text = text.replace('\u{a0}', " ");
    let mut lines: Vec<_> = text.trim_end().lines().skip_while(|it| it.trim().is_empty()).collect();
    if let [first, .., last] = lines[..]
        && first.trim().starts_with("```")
        && last.trim() == "```"
    {
        lines = lines[1..lines.len() - 1].to_vec();
    }
    let indent = |line: &&str| line.len() - line.trim_start_matches([' ', '\t']).len();
    let shared = lines.iter().filter(|it| !it.trim().is_empty()).map(indent).min().unwrap_or(0);
    lines.iter().flat_map(|line| [line.get(shared..).unwrap_or_default(), "\n"]).collect()
}

fn of_text(text: &str, here: SubmitContext) -> Result<(JobSpec, sbatch::Reading), UserError> {
    if text.trim().is_empty() {
        return Err(UserError::new("paste a job file or a Slurm script"));
    }
    let mut builder = JobBuilder::new(here);
    let text = unwrapped(&job_file::decode(text.as_bytes())?);
    let reading = if Batch::is_script("", &text) {
        sbatch::read("sbatch", &text, &mut builder)?
    } else {
        job_file::read(text.as_bytes(), &mut builder).map(|()| sbatch::Reading::default())?
    };
    let job = builder.finish()?;
    if let Some(upload) = job.files.uploads().first() {
        let fault = format!("a browser cannot upload {}", upload.path.display());
        return Err(UserError::new(fault).hint("use a git repository or a URL, or `remuda submit`"));
    }
    Ok((job, reading))
}

/// This blocks. Where it gives nothing, the form has the faults.
pub fn read(form: &mut Form, base: JobSpec, here: SubmitContext) -> Option<Reading> {
    // As if from a shell on the head, in its user's home. A clone has its own directory.
    let origin = form.stated("clone").is_none().then(|| Origin {
        hostname: gethostname::gethostname().to_string_lossy().into_owned(),
        folder: here.home.clone(),
        env: Default::default(),
    });
    let (job, reading) = if is_pasted(form) {
        let read = of_text(form.raw("text"), here);
        form.check("text", read.map_err(Into::into))?
    } else {
        (of_fields(form, base, here)?, sbatch::Reading::default())
    };
    let hold = reading.hold;
    let wait_for_nodes = form.stated(WAIT_FOR_NODES).is_some();
    let submission = Submission { origin, wait_for_nodes, hold, ..Submission::of(job) };
    Some(Reading { submission, notes: reading.warnings })
}

#[cfg(test)]
mod tests {
    use maud::Render;
    use remuda_common::base::time::TimeZone;

    use super::*;

    fn here() -> SubmitContext {
        let folder = "/home/ann".into();
        let now = Timestamp::from_millis(0);
        SubmitContext { folder, home: None, now, zone: TimeZone::UTC }
    }

    const JOB: &str = "
name: big
time: 2h
grace: 5m
workspace: {git: 'https://example.org/code', ref: v1}
outputs: [model, 'logs/*']
roles:
  ps: {command: [python, ps.py, 'a b'], auxiliary: true, labels: {rack: r1}}
  worker: {command: 'python w.py | tee out', gpus: 'h100:2', nodes: 2..4, env: {A: \"1\\n2\"}, memory: 1500M}
";

    #[test]
    fn a_clone_differs_only_in_what_was_changed() {
        let (job, _) = of_text(JOB, here()).unwrap();
        let mut form = Form::default();
        fill(&mut form, &job);
        assert_eq!(of_fields(&mut form, job.clone(), here()), Some(job.clone()));

        for (name, value) in [("ref", "v2"), ("time", ""), ("gpus-1", "4"), ("roles", "1")] {
            form.set(name, value);
        }
        let changed = JOB.replace("v1", "v2").replace("time: 2h", "").replace("'h100:2'", "4");
        let mut wanted = of_text(&changed, here()).unwrap().0;
        wanted.roles.remove(0);
        assert_eq!(of_fields(&mut form, job, here()), Some(wanted));
    }

    const SCRIPT_TEXT: &str = "#!/bin/sh\n#SBATCH --gpus=2\n\nif true; then\n  echo one\nfi\n";

    #[test]
    fn what_is_pasted_from_a_wiki_is_the_same_job() {
        for clean in [SCRIPT_TEXT, JOB] {
            let indented: String = clean.lines().map(|it| format!("    {it}\n")).collect();
            for pasted in [
                format!("```sh\n{clean}```\n"),
                format!("\n{indented}"),
                clean.replace(' ', "\u{a0}"),
            ] {
                assert_eq!(of_text(&pasted, here()).unwrap().0, of_text(clean, here()).unwrap().0);
            }
        }
    }

    #[test]
    fn a_cloned_script_can_be_edited_but_for_its_directives() {
        let (job, _) = of_text(SCRIPT_TEXT, here()).unwrap();
        let with = |old, new| {
            let mut form = Form::default();
            fill(&mut form, &job);
            form.set(SCRIPT, form.raw(SCRIPT).replace(old, new));
            of_fields(&mut form, job.clone(), here())
        };
        assert_eq!(
            with("one", "two"),
            Some(of_text(&SCRIPT_TEXT.replace("one", "two"), here()).unwrap().0)
        );
        assert_eq!(with("gpus=2", "gpus=4"), None);
    }

    #[test]
    fn every_field_that_is_wrong_is_marked() {
        let mut form = Form::default();
        for (name, value) in [("time", "soon"), ("memory-0", "16"), ("gpus-0", "1")] {
            form.set(name, value);
        }
        assert_eq!(of_fields(&mut form, JobSpec::default(), here()), None);
        let is_marked = |name| form.field(name, "").render().0.contains("aria-invalid");
        let marked = ["time", "memory-0", "command-0", "gpus-0"].map(is_marked);
        assert_eq!(marked, [true, true, true, false]);
    }
}
