"""gcu-zoo publish RUN --to DEST"""

from gcu_zoo.commands import command_parser


def run(argv: list[str]) -> None:
    parser = command_parser("publish")
    parser.add_argument("run", metavar="RUN", help="a finished run's folder, or a model published before")
    parser.add_argument(
        "--to",
        required=True,
        metavar="DEST",
        help="a folder, hf-hub:<org>/<repo> or wandb:<entity>/<project>/<artifact>[:<alias>]",
    )
    parser.add_argument("--fp16", action="store_true", help="store the weights in half the space")
    parser.add_argument("--public", action="store_true", help="make a new Hugging Face repository public")
    parser.add_argument("--overwrite", action="store_true", help="replace the model that is there")
    parser.add_argument(
        "--rescore", action="store_true", help="list the published file's figures, in place of the run's"
    )
    parser.add_argument("--data.root", dest="root", metavar="DIR", help="the data set, for --rescore")
    args = parser.parse_args(argv)
    if args.root and not args.rescore:
        parser.error("--data.root is only for --rescore")

    from gcu_zoo.zoo import publish

    options = {key: getattr(args, key) for key in ("fp16", "public", "overwrite", "rescore", "root")}
    address = publish(args.run, args.to, **options)
    print(f"Published to {address}")
