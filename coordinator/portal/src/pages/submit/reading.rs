//! Turns the form into a job. A clone keeps every setting that the form does not change.

use remuda_common::{
    api::submission::{Origin, Submission},
    base::{error::UserError, limits, text::joined, time::Timestamp},
    job::{
        dependencies::Dependencies,
        slurm::{Batch, DIRECTIVE_PREFIX},
        spec::JobSpec,
    },
};
use remuda_submit::{
    builder::{JobBuilder, SubmitContext},
    job_file, sbatch,
    settings::Widget,
};

use super::fields::{FormField, job_fields, role_fields};
use crate::ui::form::{Form, WHOLE_FORM};

/// The field that replaces the command in a clone of a Slurm script.
pub const SCRIPT: &str = "script";
pub const WAIT_FOR_NODES: &str = "wait-for-nodes";

pub struct FormSubmission {
    pub submission: Submission,
    pub notes: Vec<String>,
}

pub fn is_pasted(form: &Form) -> bool {
    form.text("as") == "text"
}

/// The numbers of the roles in the form. A role keeps its number when another is removed, because
/// the number is its position in the job that is being cloned.
pub fn roles(form: &Form) -> Vec<usize> {
    let numbers = form.text("roles").split(',').filter_map(|number| number.parse::<u16>().ok());
    let numbers: Vec<_> = numbers.map(usize::from).take(limits::ROLES).collect();
    if numbers.is_empty() { vec![0] } else { numbers }
}

/// The name of an HTML input. The field of a role has the role's number at its end.
pub fn key(role: Option<usize>, name: &str) -> String {
    role.map_or(name.to_owned(), |role| format!("{name}-{role}"))
}

/// Removes from a job what held only for that run.
pub fn for_cloning(mut job: JobSpec, now: Timestamp) -> JobSpec {
    job.after = Dependencies::default();
    job.retry_of = None;
    job.booking = None;
    job.deadline.take_if(|deadline| *deadline <= now);
    // A size that `auto` chose is chosen again.
    for role in &mut job.roles {
        if role.auto_memory {
            role.memory = None;
        }
        if role.auto_gpu_memory {
            role.gpu_memory = None;
        }
    }
    job
}

/// Fills the form with the settings of a job that is being cloned.
pub fn fill(form: &mut Form, job: &JobSpec) {
    for field in job_fields() {
        form.set(&field.name, (field.value.show)(job));
    }
    for (number, role) in job.roles.iter().enumerate() {
        form.set(&key(Some(number), "role"), &role.name);
        for field in role_fields() {
            form.set(&key(Some(number), &field.name), (field.value.show)(role));
        }
    }
    if let Some(batch) = &job.slurm {
        form.set(SCRIPT, &batch.script);
    }
    form.set("roles", joined(0..job.roles.len(), ","));
}

/// Resets the settings of `base` that the form has changed. Returns the fields that must then be set.
fn reset_changed<T>(
    form: &Form,
    role: Option<usize>,
    mut fields: Vec<FormField<T>>,
    base: &mut T,
) -> Vec<FormField<T>> {
    let differs = |field: &FormField<T>, base: &T| {
        form.text(&key(role, &field.name)) != (field.value.show)(base).trim()
    };
    let changed: Vec<_> = fields.iter().filter(|field| differs(field, base)).collect();
    for field in changed {
        (field.value.reset)(base);
    }
    // Resetting one setting can reset another, as a git ref does its URL, so all are compared again.
    fields.retain(|field| differs(field, base));
    fields
}

/// Sets each of `fields` from the form, and marks those that are wrong.
fn apply<T>(
    form: &mut Form,
    builder: &mut JobBuilder,
    role: Option<usize>,
    fields: &[FormField<T>],
    is_script: bool,
) {
    for FormField { name, appearance, setting, .. } in fields {
        form.parse_with(&key(role, name), |text| {
            let values = match appearance.widget {
                Widget::Lines => {
                    text.lines().map(str::trim).filter(|line| !line.is_empty()).collect()
                }
                _ => vec![text],
            };
            for value in values {
                if is_script {
                    setting.override_with(builder, value)?;
                } else {
                    setting.set(builder, value)?;
                }
            }
            Ok(())
        });
    }
}

/// Takes the edited text of a cloned script. Its directives are already in the other fields, so a
/// change to them is refused.
fn edit_script(form: &mut Form, batch: &mut Batch) {
    let directives = |script: &str| -> String {
        script.lines().filter(|line| line.starts_with(DIRECTIVE_PREFIX)).collect()
    };
    let edited = form.raw(SCRIPT).to_owned();
    if directives(&edited) != directives(&batch.script) {
        let error = UserError::new("a clone does not read its `#SBATCH` lines again");
        form.add_error(
            SCRIPT,
            error.hint("use the fields below, or paste the script as a new job"),
        );
    }
    batch.script = edited;
}

/// Marks the fields of one role that contradict each other, or leave the role nothing to run.
fn check_role_fields(form: &mut Form, number: usize, is_script: bool) {
    let is_stated = |name| form.is_filled(&key(Some(number), name));
    let has_two_counts = is_stated("replicas") && is_stated("nodes");
    let has_nothing_to_run = !is_script && !is_stated("command") && !is_stated("image");
    if has_two_counts {
        let error = UserError::new("give a number of tasks or of nodes, not both");
        form.add_error(&key(Some(number), "nodes"), error);
    }
    if has_nothing_to_run {
        let error = UserError::new("give a command, or an image that has its own");
        form.add_error(&key(Some(number), "command"), error);
    }
}

/// Builds the job from the form's fields. `base` is the job that is being cloned, or an empty one.
fn of_fields(form: &mut Form, mut base: JobSpec, here: SubmitContext) -> Option<JobSpec> {
    let base_roles = std::mem::take(&mut base.roles);
    let is_script = base.slurm.is_some();
    if let Some(batch) = &mut base.slurm {
        edit_script(form, batch);
    }
    let job_changes = reset_changed(form, None, job_fields(), &mut base);
    let mut builder = JobBuilder::based_on(here, base);

    let numbers = roles(form);
    for (position, &number) in numbers.iter().enumerate() {
        let mut role = base_roles.get(number).cloned().unwrap_or_default();
        let name_key = key(Some(number), "role");
        role.name = form.parse(&name_key).unwrap_or(role.name);
        let has_this_name =
            |other: &usize| form.text(&key(Some(*other), "role")) == role.name.as_str();
        if numbers[..position].iter().any(has_this_name) {
            form.add_error(&name_key, UserError::new("another role has this name"));
        }
        check_role_fields(form, number, is_script);

        let role_changes = reset_changed(form, Some(number), role_fields(), &mut role);
        if position == 0 {
            builder.first_role(role);
        } else {
            builder.next_role(role);
        }
        apply(form, &mut builder, Some(number), &role_changes, is_script);
    }
    apply(form, &mut builder, None, &job_changes, false);
    if form.has_errors() {
        return None;
    }
    form.check(WHOLE_FORM, builder.finish().map_err(Into::into))
}

/// Builds the job from a pasted job file or Slurm script.
fn of_text(
    text: &str,
    here: SubmitContext,
) -> Result<(JobSpec, sbatch::SubmissionOptions), UserError> {
    if text.trim().is_empty() {
        return Err(UserError::new("paste a job file or a Slurm script"));
    }
    let mut builder = JobBuilder::new(here);
    let text = remuda_submit::text::clean_pasted(&remuda_submit::text::decode(text.as_bytes())?);
    let reading = if Batch::is_script("", &text) {
        sbatch::read("sbatch", &text, &mut builder)?
    } else {
        job_file::read(text.as_bytes(), &mut builder)
            .map(|()| sbatch::SubmissionOptions::default())?
    };
    let job = builder.finish()?;
    if let Some(upload) = job.files.uploads().first() {
        let fault = format!("a browser cannot upload {}", upload.path.display());
        return Err(UserError::new(fault).hint("use a git repository or a URL, or `remuda submit`"));
    }
    Ok((job, reading))
}

/// Reads the form. If this returns `None`, the errors are marked in the form. This function blocks.
pub fn read(form: &mut Form, base: JobSpec, here: SubmitContext) -> Option<FormSubmission> {
    // A new job is submitted as if from a shell on the head, in its user's home.
    // A clone has its own directory.
    let origin = form.value("clone").is_none().then(|| Origin {
        hostname: gethostname::gethostname().to_string_lossy().into_owned(),
        folder: here.home.clone(),
        env: Default::default(),
    });
    let (job, reading) = if is_pasted(form) {
        let read = of_text(form.raw("text"), here);
        form.check("text", read.map_err(Into::into))?
    } else {
        (of_fields(form, base, here)?, sbatch::SubmissionOptions::default())
    };
    let hold = reading.hold;
    let wait_for_nodes = form.is_filled(WAIT_FOR_NODES);
    let submission = Submission { origin, wait_for_nodes, hold, ..Submission::new(job) };
    Some(FormSubmission { submission, notes: reading.warnings })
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
            let indented: String = clean.lines().map(|line| format!("    {line}\n")).collect();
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
