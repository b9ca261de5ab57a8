//! `dev --demo`: three made-up teams keep the cluster busy. Their jobs are real containers, which only
//! print and sleep, and end by themselves within minutes.

use std::time::Duration;

use remuda_common::{
    api::{nodes::NodeView, submission::Submission},
    auth::users::UserRequest,
    base::units::{Gpus, Seconds},
    job::{
        spec::{JobSpec, RoleSpec},
        state::JobState,
    },
    node::maintenance::DrainRequest,
    policy::PolicyFile,
};

use remuda_client::{Client, routes};

use crate::{commands::jobs::submit, local::account::own_identity};

pub const NODES: u8 = 6;
pub const GPUS: &str = "H100:80G:8";

const MAX_PENDING_JOBS: u64 = 5;
const POLICY: &str = "
[classes.default]
[classes.language]
weight = 300
[classes.vision]
weight = 200
[classes.speech]
weight = 100
";

/// The script of every job. Its arguments are the number of steps, which take 5 s each, and the step at
/// which it fails.
const TRAIN: &str = r#"echo "task $REMUDA_TASK_INDEX on $REMUDA_GPUS: loading the data set"
for step in $(seq "$1"); do
  sleep 5
  [ "$step" = "$2" ] && { echo "RuntimeError: the loss is NaN at step ${step}00" >&2; exit 1; }
  loss=$((200 + 24000 / (step + 7) + step * 37 % 41))
  printf 'step %5d  loss %d.%03d  lr 3.0e-4\n' "${step}00" $((loss / 1000)) $((loss % 1000))
done
echo done"#;

/// One made-up training run.
struct DemoJob {
    team: &'static str,
    name: &'static str,
    tasks: u32,
    /// The GPUs of each task.
    gpus: Gpus,
    steps: u64,
    failing_step: Option<u64>,
}

const fn job(
    team: &'static str,
    name: &'static str,
    tasks: u32,
    gpus: Gpus,
    steps: u64,
) -> DemoJob {
    DemoJob { team, name, tasks, gpus, steps, failing_step: None }
}

/// `Gpus` counts thousandths of a GPU.
const JOBS: [DemoJob; 13] = [
    job("language", "pretrain-7b", 2, Gpus(8000), 110),
    job("vision", "vit-large", 1, Gpus(4000), 80),
    job("speech", "asr-finetune", 1, Gpus(2000), 60),
    job("vision", "eval-imagenet", 1, Gpus(1000), 3),
    job("language", "reward-model", 1, Gpus(4000), 50),
    DemoJob { failing_step: Some(4), ..job("speech", "tts-vocoder", 1, Gpus(1000), 30) },
    job("vision", "diffusion-256", 1, Gpus(8000), 90),
    job("vision", "lr-sweep", 3, Gpus(1000), 24),
    job("language", "tokenizer-check", 1, Gpus(500), 40),
    job("speech", "diarisation", 1, Gpus(2000), 45),
    job("language", "sft-chat", 1, Gpus(8000), 70),
    job("vision", "segmentation", 1, Gpus(4000), 36),
    job("language", "eval-harness", 1, Gpus(2000), 16),
];

/// The size to which the demo's jobs are cut, so that they fit whatever `--fake-nodes` and `--fake-gpus` say.
pub struct Demo {
    nodes: u32,
    gpus_per_node: Gpus,
}

/// Adds the teams and their classes, and drains one GPU so that the portal has something to point out.
async fn populate(client: &Client, nodes: &[NodeView], gpus_per_node: u32) -> anyhow::Result<()> {
    let identity = own_identity()?;
    let user = UserRequest {
        uid: Some(identity.uid),
        gid: Some(identity.gid),
        service: true,
        ..UserRequest::default()
    };
    for team in ["language", "vision", "speech"] {
        client.send(routes::set_user(&team.parse()?, &user)).await?;
    }
    if let Some(last) = nodes.last()
        && gpus_per_node > 2
    {
        let reason = Some("its fan is to be replaced".to_owned());
        let request = DrainRequest { gpu: Some("2".to_owned()), at: None, reason };
        client.send(routes::drain_node(&last.name, &request)).await?;
    }
    let policy = PolicyFile { text: POLICY.to_owned(), dry_run: false };
    Ok(client.send(routes::apply_policy(&policy)).await?)
}

async fn pending_jobs(client: &Client) -> anyhow::Result<u64> {
    let status = client.call(routes::status()).await?;
    Ok(status.totals.jobs.get(&JobState::Pending).copied().unwrap_or(0))
}

impl Demo {
    /// Prepares the cluster, unless it has classes already. So changes from an earlier demo are kept.
    pub async fn set_up(client: &Client, nodes: &[NodeView]) -> anyhow::Result<Self> {
        let policy = client.call(routes::show_policy()).await?.policy;
        let gpus = nodes.iter().map(|node| node.gpus_total).min().unwrap_or(1);
        if policy["classes"].as_object().is_none_or(|classes| classes.len() <= 1) {
            populate(client, nodes, gpus).await?;
        }
        // Jobs must fit without the drained GPU.
        Ok(match nodes.len() as u32 {
            1 => {
                Self { nodes: 1, gpus_per_node: Gpus::whole(gpus.saturating_sub(1).max(1).into()) }
            }
            count => Self { nodes: count - 1, gpus_per_node: Gpus::whole(gpus.into()) },
        })
    }

    fn submission(&self, job: &DemoJob) -> anyhow::Result<Submission> {
        let is_array = job.name.ends_with("sweep");
        let steps = job.steps.to_string();
        let failing_step = job.failing_step.unwrap_or(0).to_string();
        let command = ["/bin/sh", "-c", TRAIN, job.name, &steps, &failing_step];
        let role = RoleSpec {
            replicas: if is_array { 1 } else { job.tasks.min(self.nodes) },
            gpus: job.gpus.min(self.gpus_per_node),
            command: command.map(str::to_owned).into(),
            ..RoleSpec::default()
        };
        let spec = JobSpec {
            name: job.name.to_owned(),
            class: Some(job.team.parse()?),
            array: if is_array { Some(format!("1-{}", job.tasks).parse()?) } else { None },
            time_limit: Some(Seconds::minutes(job.steps / 10 + 1)),
            grace: Seconds(2),
            roles: vec![role],
            ..JobSpec::default()
        };
        Ok(Submission { user: Some(job.team.parse()?), ..Submission::new(spec) })
    }

    async fn submit_when_there_is_room(
        &self,
        client: &Client,
        job: &DemoJob,
    ) -> anyhow::Result<()> {
        while pending_jobs(client).await? >= MAX_PENDING_JOBS {
            tokio::time::sleep(Duration::from_secs(3)).await;
        }
        submit::send_quietly(client, routes::submit_job(&self.submission(job)?)).await?;
        Ok(())
    }

    /// Submits the jobs over and over, until the future is dropped.
    pub async fn run(&self, client: &Client) {
        for job in JOBS.iter().cycle() {
            // The user is free to remove a team or a class, and the demo goes on without it.
            if let Err(error) = self.submit_when_there_is_room(client, job).await {
                tracing::warn!("the demo leaves out its job {}: {error:#}", job.name);
                tokio::time::sleep(Duration::from_secs(10)).await;
            }
            tokio::time::sleep(Duration::from_millis(300)).await;
        }
    }
}
