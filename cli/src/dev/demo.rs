//! `dev --demo`: three made-up teams keep the cluster busy. Their jobs are real containers, which only
//! print and sleep, and end by themselves within minutes.

use std::time::Duration;

use remuda_common::{
    api::{nodes::NodeView, status::Status, submission::Submission},
    auth::users::{UserRequest, UserSet},
    base::units::{Gpus, Seconds},
    job::{
        spec::{JobSpec, RoleSpec},
        state::JobState,
    },
    node::maintenance::DrainRequest,
    policy::{PolicyEffect, PolicyFile, PolicyView},
};

use reqwest::Method;

use crate::{
    client::{Client, login},
    commands::jobs::submit,
};

pub const NODES: u8 = 6;
pub const GPUS: &str = "H100:80G:8";

const WAITING_JOBS: u64 = 5;
const POLICY: &str = "
[classes.default]
[classes.language]
weight = 300
[classes.vision]
weight = 200
[classes.speech]
weight = 100
";

/// Its arguments are the number of steps, which take 5 s each, and the step at which it fails.
const TRAIN: &str = r#"echo "task $REMUDA_TASK_INDEX on $REMUDA_GPUS: loading the data set"
for step in $(seq "$1"); do
  sleep 5
  [ "$step" = "$2" ] && { echo "RuntimeError: the loss is NaN at step ${step}00" >&2; exit 1; }
  loss=$((200 + 24000 / (step + 7) + step * 37 % 41))
  printf 'step %5d  loss %d.%03d  lr 3.0e-4\n' "${step}00" $((loss / 1000)) $((loss % 1000))
done
echo done"#;

/// Its team, its name, its tasks, each one's GPUs in thousandths, its steps, and the one that fails.
type Plot = (&'static str, &'static str, u32, u64, u64, u64);

/// They come round again and again.
const PLOTS: [Plot; 13] = [
    ("language", "pretrain-7b", 2, 8000, 110, 0),
    ("vision", "vit-large", 1, 4000, 80, 0),
    ("speech", "asr-finetune", 1, 2000, 60, 0),
    ("vision", "eval-imagenet", 1, 1000, 3, 0),
    ("language", "reward-model", 1, 4000, 50, 0),
    ("speech", "tts-vocoder", 1, 1000, 30, 4),
    ("vision", "diffusion-256", 1, 8000, 90, 0),
    ("vision", "lr-sweep", 3, 1000, 24, 0),
    ("language", "tokenizer-check", 1, 500, 40, 0),
    ("speech", "diarisation", 1, 2000, 45, 0),
    ("language", "sft-chat", 1, 8000, 70, 0),
    ("vision", "segmentation", 1, 4000, 36, 0),
    ("language", "eval-harness", 1, 2000, 16, 0),
];

pub struct Demo {
    /// So that its jobs fit whatever `--fake-nodes` and `--fake-gpus` say.
    nodes: u32,
    gpus_per_node: Gpus,
}

impl Demo {
    /// What has been changed in an earlier demo here stays.
    pub async fn set_up(client: &Client, nodes: &[NodeView]) -> anyhow::Result<Self> {
        let own = login::own_identity()?;
        let policy: PolicyView = client.call(client.get("policy")).await?;
        let gpus = nodes.iter().map(|node| node.gpus_total).min().unwrap_or(1);
        if policy.policy["classes"].as_object().is_none_or(|classes| classes.len() <= 1) {
            let user = UserRequest {
                uid: Some(own.uid),
                gid: Some(own.gid),
                service: true,
                ..UserRequest::default()
            };
            for team in ["language", "vision", "speech"] {
                client
                    .call::<UserSet>(
                        client.request(Method::PUT, &format!("users/{team}")).json(&user),
                    )
                    .await?;
            }
            if let Some(last) = nodes.last().filter(|_| gpus > 2) {
                let gpu = Some("2".to_owned());
                let reason = Some("its fan is to be replaced".to_owned());
                let drain = client.post(&format!("nodes/{}/drain", last.name));
                client
                    .call::<NodeView>(drain.json(&DrainRequest { gpu, at: None, reason }))
                    .await?;
            }
            let file = PolicyFile { text: POLICY.to_owned(), dry_run: false };
            client.call::<PolicyEffect>(client.post("policy").json(&file)).await?;
        }
        // One node has a GPU less.
        let (nodes, gpus) = match nodes.len() as u32 {
            1 => (1, gpus.saturating_sub(1).max(1)),
            count => (count - 1, gpus),
        };
        Ok(Self { nodes, gpus_per_node: Gpus::whole(gpus.into()) })
    }

    fn job(&self, (team, name, tasks, gpus, steps, fails_at): Plot) -> anyhow::Result<Submission> {
        let is_sweep = name.ends_with("sweep");
        let command = ["/bin/sh", "-c", TRAIN, name, &steps.to_string(), &fails_at.to_string()];
        let role = RoleSpec {
            replicas: if is_sweep { 1 } else { tasks.min(self.nodes) },
            gpus: Gpus(gpus).min(self.gpus_per_node),
            command: command.map(str::to_owned).into(),
            ..RoleSpec::default()
        };
        let job = JobSpec {
            name: name.to_owned(),
            class: Some(team.parse()?),
            array: is_sweep.then(|| format!("1-{tasks}").parse()).transpose()?,
            time_limit: Some(Seconds::minutes(steps / 10 + 1)),
            grace: Seconds(2),
            roles: vec![role],
            ..JobSpec::default()
        };
        Ok(Submission { user: Some(team.parse()?), ..Submission::of(job) })
    }

    async fn submit_when_there_is_room(&self, client: &Client, plot: Plot) -> anyhow::Result<()> {
        let waiting = |status: Status| status.totals.jobs.get(&JobState::Pending).copied();
        while waiting(client.call(client.get("status")).await?) >= Some(WAITING_JOBS) {
            tokio::time::sleep(Duration::from_secs(3)).await;
        }
        submit::send_quietly(client, "jobs", &self.job(plot)?).await.map(drop)
    }

    pub async fn play(&self, client: &Client) -> anyhow::Result<()> {
        for plot in PLOTS.into_iter().cycle() {
            // Its visitor may have removed a team or a class, which is theirs to try.
            if let Err(error) = self.submit_when_there_is_room(client, plot).await {
                tracing::warn!("the demo leaves out its job {}: {error:#}", plot.1);
                tokio::time::sleep(Duration::from_secs(10)).await;
            }
            tokio::time::sleep(Duration::from_millis(300)).await;
        }
        Ok(())
    }
}
