"""A v1 taskset of several turns, written for Verifiers alone."""

import verifiers.v1 as vf

__all__ = ["Doubling", "SecondChance"]


class Data(vf.TaskData):
    answer: str


class Double(vf.Task[Data, vf.State, vf.TaskConfig]):
    @vf.reward(weight=2.0)
    async def correct(self, trace: vf.Trace) -> float:
        return 1 / 0 if trace.last_reply == "break" else float(trace.last_reply == self.data.answer)

    @vf.metric
    async def turns(self, trace: vf.Trace) -> float:
        return trace.num_turns


class Config(vf.TasksetConfig):
    count: int = 3
    image: str | None = None


class Doubling(vf.Taskset[Double, Config]):
    def load(self):
        for i in range(self.config.count):
            data = Data(prompt=str(i), system_prompt="Double it.", answer=str(2 * i), image=self.config.image)
            yield Double(data, self.config.task)


class Seats(vf.EnvConfig):
    agent: vf.AgentConfig = vf.AgentConfig()


class SecondChance(vf.Env[Seats]):
    async def run(self, task, agents):
        async with agents.agent.interaction(task) as interaction:
            first = await interaction.turn()
            if first.last_reply != task.data.answer:
                await interaction.turn("No.")
        interaction.trace.record_reward("at_once", first.last_reply == task.data.answer, 0.5)
