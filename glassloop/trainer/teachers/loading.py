"""From the checked settings to the run's teacher."""

from collections.abc import Mapping
from pathlib import PurePosixPath

from glassloop.configs.schema import Config
from glassloop.distributed import Cluster
from glassloop.rollout.tokenizer import ChatTokenizer
from glassloop.trainer.teachers.base import Teacher
from glassloop.trainer.teachers.by_source import TeachersBySource
from glassloop.trainer.teachers.checks import CheckedTeacher
from glassloop.trainer.teachers.ema import EmaTeacher
from glassloop.trainer.teachers.local import LocalTeacher
from glassloop.trainer.teachers.served import ServedTeacher


def load_teacher(
    config: Config,
    checked: Mapping[str | None, CheckedTeacher],
    chat: ChatTokenizer,
    cluster: Cluster,
) -> Teacher | None:
    def load(teacher: CheckedTeacher) -> Teacher:
        if teacher.client:
            return ServedTeacher(teacher.client, teacher.top_k, teacher.width, cluster)
        kind = EmaTeacher if teacher.config.self_distill else LocalTeacher
        return kind(config.model_copy(update={"teacher": teacher.config}), cluster, chat)

    if checked.keys() <= {None}:
        return load(checked[None]) if checked else None
    # A teacher is named by the last part of its model's name, unless another's is the same.
    distinct = list(dict.fromkeys(checked.values()))
    models = [str(t.client.model if t.client else t.config.model) for t in distinct]
    short = [PurePosixPath(model).name for model in models]
    names = {
        teacher: name if short.count(name) == 1 else str(teacher.config.url or teacher.config.model)
        for teacher, name in zip(distinct, short, strict=True)
    }
    teachers = {name: load(teacher) for teacher, name in names.items()}
    return TeachersBySource(teachers, {source: names[t] for source, t in checked.items()})
