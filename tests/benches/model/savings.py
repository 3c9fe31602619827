"""How true `tokens_saved_via_batching` is: each job is run both ways, and the usage compared.

scripts/local-model.sh python3 tests/benches/model/savings.py [TEXT ...]
"""

import sys

from common import header, row, run
from tasks import ORDERS_SYSTEM, TICKETS_SYSTEM, tickets

PROSE = f"{TICKETS_SYSTEM}\n\nThe rules again, because they matter:\n\n{TICKETS_SYSTEM}"
CODE = "Say whether the call returns true, given these functions:\n" + "".join(
    f"fn is_valid_{n}(x: &[u32]) -> bool {{\n    x.iter().all(|v| *v % {n + 2} == 0)\n}}\n"
    for n in range(12)
)
RUSSIAN = (
    "Вы сортируете обращения покупателей книжного магазина. Прочитайте обращение и решите, "
    "доволен ли покупатель. Не отвечайте ему и не объясняйте свой выбор. "
) * 4
CHINESE = "你负责整理书店顾客的留言。请阅读留言并判断顾客是否满意。不要回复顾客也不要解释原因。" * 5

JOBS = {
    "prose": (PROSE, (tickets() * 2)[:100]),
    "code": (CODE, [f"is_valid_{n % 12}(&[{n}, {2 * n}])" for n in range(30)]),
    "Russian": (RUSSIAN, [f"Заказ номер {n} пришёл вовремя, спасибо." for n in range(30)]),
    "Chinese": (CHINESE, [f"第{n}号订单送到时已经损坏了。" for n in range(30)]),
    "little shared": (ORDERS_SYSTEM, [f"Are {n} pens in stock?" for n in range(30)]),
}

header("Text", "Tasks", "Requests", "Tokens", "Tokens alone", "Truly saved", "Reported", "Error")
for name, (system, prompts) in JOBS.items():
    if sys.argv[1:] and name not in sys.argv:
        continue
    flags = ["--system", system, "--choices", "yes,no"]
    batched = run(prompts, flags, batching={"auditEvery": 0}).metrics
    alone = run(prompts, flags, batching={"mode": "separate"}).metrics
    truth = alone["total_tokens"] - batched["total_tokens"]
    claim = batched["tokens_saved_via_batching"]
    row(
        name,
        len(prompts),
        f"{batched['requests_total']} against {alone['requests_total']}",
        *(f"{n:,}" for n in (batched["total_tokens"], alone["total_tokens"], truth, claim)),
        f"{claim / truth - 1:+.1%}",
    )
