"""Tries the docs' recipe for other languages on Chinese tickets. They are model-written and model-labelled."""

import click

import bbt_ipt
from bbt_ipt.core.settings import SENTENCE_MODEL

MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_TRAINING_ROWS = 6
_TICKETS = {
    "billing": """我的卡被扣了两次钱 退款什么时候能到账 发票上的金额不对 这笔手续费是怎么回事 我想换一张信用卡付款
        优惠券没有抵扣 取消订阅后还在收费 请给我开一张收据 价格比广告上的贵 银行说这笔付款被拒绝了
        为什么这个月的账单涨了 能不能分期支付""",
    "delivery": """我的包裹还没有到 快递员送错了地址 箱子到的时候是空的 物流信息三天没有更新 可以改成周六送货吗
        东西被放在门外淋湿了 订单什么时候发货 我想修改收货地址 显示已签收但我没收到 货物卡在海关了
        司机没有按门铃就走了 两件商品只寄来了一件""",
    "technical": """应用一打开就闪退 我无法登录账号 网页一直在加载 更新以后没有声音了 重置密码的链接打不开
        上传照片时出现错误 设备连不上无线网络 屏幕总是卡住 搜索按钮点了没有反应 安装到一半就失败了
        手机和电脑的数据不同步 软件运行得特别慢""",
}


@click.command(help=__doc__)
def main() -> None:
    train, test = (
        [{"text": text, "label": label} for label, texts in _TICKETS.items() for text in texts.split()[part]]
        for part in (slice(_TRAINING_ROWS), slice(_TRAINING_ROWS, None))
    )
    for encoder in (SENTENCE_MODEL, MULTILINGUAL):
        record = bbt_ipt.baseline(train, test=test, method="readout", sentence_model=encoder).record
        click.echo(f"{encoder}: {record['test_score']:.1f}, and the model alone {record['ladder']['untuned']:.1f}")


if __name__ == "__main__":
    main()
